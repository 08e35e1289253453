//! systemd, where the agent runs under it.

use sd_notify::NotifyState;
use tokio::process::Command;
use tokio::time::timeout;

use crate::model::time::seconds;

/// Reports the start, and then feeds the watchdog for as long as the agent's thread runs.
pub async fn supervise() -> std::convert::Infallible {
    let _ = sd_notify::notify(&[NotifyState::Ready]);
    let Some(limit) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    loop {
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(limit / 3).await;
    }
}

/// Whether the whole host is going down, rather than only this unit.
pub async fn is_shutting_down() -> bool {
    let state =
        timeout(seconds(2), Command::new("systemctl").arg("is-system-running").kill_on_drop(true).output()).await;
    match state {
        Ok(Ok(output)) if !output.stdout.is_empty() => output.stdout.trim_ascii() == b"stopping",
        unknown => {
            tracing::warn!(systemctl = ?unknown, "cannot tell whether the host is shutting down, so the node is not drained");
            false
        }
    }
}
