//! Why something is not done yet.

use std::fmt;

use super::fact::Unknown;
use crate::model::PodId;
use crate::model::time::Time;

pub use crate::model::WaitKind;

/// A stage's proof that it is done, or else what it waits for.
pub type Progress<Done> = Result<Done, Waits>;

#[derive(Clone, Debug, PartialEq)]
pub struct Wait {
    pub kind: WaitKind,
    pub pod: Option<PodId>,
    pub why: Box<str>,
    /// When it ends by itself, where that is known.
    pub until: Option<Time>,
}

impl Wait {
    pub(super) fn new(kind: WaitKind, why: impl Into<String>) -> Self {
        Self { kind, pod: None, why: why.into().into(), until: None }
    }

    pub(super) fn until(self, until: Time) -> Self {
        Self { until: Some(until), ..self }
    }

    /// The wait for a call, which is a fault if its last attempt failed. `failing` follows the word "cannot".
    pub(super) fn unless_failed(self, failing: impl fmt::Display, error: Option<&String>) -> Self {
        error.map_or(self, |error| Self::new(WaitKind::Fault, format!("cannot {failing}: {error}")))
    }

    pub(super) fn about(self, pod: &PodId) -> Self {
        Self { pod: Some(pod.clone()), ..self }
    }
}

impl From<Unknown> for Wait {
    fn from(unknown: Unknown) -> Self {
        Self::new(if unknown.is_pending() { WaitKind::Reading } else { WaitKind::Fault }, unknown.to_string())
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.pod {
            Some(pod) => write!(formatter, "pod {pod}: {}", self.why),
            None => formatter.write_str(&self.why),
        }
    }
}

/// One wait or more, so that nothing can wait without a reason.
#[derive(Debug)]
pub struct Waits(Vec<Wait>);

impl Waits {
    /// Done once there is no wait.
    pub fn until_none(waits: impl IntoIterator<Item = Wait>) -> Progress<()> {
        let waits = Vec::from_iter(waits);
        if waits.is_empty() { Ok(()) } else { Err(Self(waits)) }
    }

    pub fn has_fault(&self) -> bool {
        self.0.iter().any(|wait| wait.kind == WaitKind::Fault)
    }

    /// Both results, or the waits of each that is not done.
    pub fn both<A, B>(one: Progress<A>, other: Progress<B>) -> Progress<(A, B)> {
        match (one, other) {
            (Ok(one), Ok(other)) => Ok((one, other)),
            (one, other) => Err(Self(one.err().into_iter().chain(other.err()).flatten().collect())),
        }
    }
}

impl From<Wait> for Waits {
    fn from(wait: Wait) -> Self {
        Self(vec![wait])
    }
}

impl IntoIterator for Waits {
    type Item = Wait;
    type IntoIter = std::vec::IntoIter<Wait>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.into_iter()
    }
}

/// The first few waits, on one line.
pub fn summary(waits: &[Wait]) -> String {
    const NAMED: usize = 3;
    let mut named: Vec<String> = waits.iter().take(NAMED).map(Wait::to_string).collect();
    if waits.len() > NAMED {
        named.push(format!("and {} more", waits.len() - NAMED));
    }
    named.join("; ")
}
