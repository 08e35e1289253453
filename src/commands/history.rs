//! `lastcall history`.

use std::time::Duration;

use anyhow::{Result, bail};
use serde_json::json;

use super::print::{self, Tone, paint, plain};
use super::{connect_to_agents, node_name};
use crate::config::cli::Format;
use crate::k8s::Access;
use crate::model::time::spell;
use crate::model::{DrainResult, Mistake, PastDrain, harm_summary, notice};

pub async fn run(access: &Access, node: Option<&str>, format: Format) -> Result<bool> {
    let node = node.map(node_name).transpose()?;
    let kubernetes = connect_to_agents(access, true).await?;
    let mut drains = kubernetes.history().await?;
    drains.retain(|past| node.as_ref().is_none_or(|node| [&past.node, &past.instance].contains(&node)));
    drains.sort_by_key(|past| std::cmp::Reverse(past.started));
    if let Some(node) = node.filter(|_| drains.is_empty())
        && kubernetes.node(&node).await?.is_none()
    {
        bail!(Mistake(format!("there is no Node {node}, and no drain of one is recorded")));
    }
    match format {
        Format::Json => print::json(&json!({"drains": drains})),
        Format::Text if drains.is_empty() => print::line("No drain is recorded."),
        Format::Text => {
            print::table(["NODE", "STARTED", "CAUSE", "TOOK", "RESULT", "APPS HURT"], drains.iter().map(row))
        }
    }
    Ok(true)
}

fn row(past: &PastDrain) -> [String; 6] {
    let tone = if past.result == DrainResult::Drained && past.hurt.is_empty() { Tone::Good } else { Tone::Notable };
    let hurt: Vec<String> = past.hurt.iter().map(|harm| plain(&harm.to_string())).collect();
    [
        plain(if past.node.is_empty() { &past.instance } else { &past.node }),
        past.started.to_string(),
        notice::names_of(&past.causes),
        spell(Duration::try_from_secs_f64(past.seconds).unwrap_or_default()),
        paint(tone, json!(past.result).as_str().unwrap_or_default()),
        if hurt.is_empty() { harm_summary(&[]) } else { hurt.join("\n") },
    ]
}
