//! `lastcall status NODE`: every wait of one drain.

use serde::Serialize;

use crate::commands::print::{self, Tone, paint, plain};
use crate::model::time::{Time, spell};
use crate::model::{Drain, Harm, StoredWait, WaitKind};

#[derive(PartialEq, Serialize)]
pub struct Waits {
    waits: Vec<Shown>,
    hurt: Vec<Harm>,
}

#[derive(PartialEq, Serialize)]
struct Shown {
    kind: WaitKind,
    pod: Option<String>,
    workload: Option<String>,
    since: Time,
    why: String,
    ends_with: String,
    /// At the latest.
    ends_by: Option<Time>,
}

impl Waits {
    pub fn of(node: &str, drain: Option<&Drain>) -> Self {
        let Drain { waits, hurt, deadline, .. } = drain.cloned().unwrap_or_default();
        let show = |wait: StoredWait| Shown {
            ends_with: wait.kind.remedy(node, wait.pod.as_deref(), &wait.why),
            ends_by: wait.until.into_iter().chain(deadline).min(),
            kind: wait.kind,
            pod: wait.pod,
            workload: wait.workload,
            since: wait.since,
            why: wait.why,
        };
        Self { waits: waits.into_iter().map(show).collect(), hurt }
    }

    pub fn is_empty(&self) -> bool {
        self.waits.is_empty()
    }

    pub fn print(&self) {
        let (now, text) = (Time::now(), |text: &Option<String>| plain(text.as_deref().unwrap_or("-")));
        let row = |wait: &Shown| {
            let (why, next) = match wait.kind.is_blocker() {
                true => (paint(Tone::Bad, &plain(&wait.why)), "What to do"),
                false => (plain(&wait.why), "Ends with"),
            };
            let left = wait.ends_by.map_or("no limit".to_owned(), |end| spell(end.since(now)));
            let detail = format!("{why}\n{next}: {}", plain(&wait.ends_with));
            [text(&wait.pod), text(&wait.workload), spell(now.since(wait.since)), left, detail]
        };
        if !self.waits.is_empty() {
            print::line("");
            print::table(["POD", "WORKLOAD", "FOR", "LEFT", "WAITING FOR"], self.waits.iter().map(row));
        }
        if !self.hurt.is_empty() {
            print::line(paint(Tone::Notable, "\nLost a replica:"));
            self.hurt.iter().for_each(|harm| print::line(format!("  {}", plain(&harm.clone().until(now).to_string()))));
        }
    }
}
