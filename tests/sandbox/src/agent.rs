//! Runs the real binary, with a cleared environment and every endpoint on loopback.

use std::process::{ExitStatus, Output, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use crate::{eventually, tools, until};

pub struct Agent {
    child: Child,
    node: String,
    log: Arc<Mutex<Vec<String>>>,
}

/// A command that has ended.
#[derive(Debug)]
pub struct Run {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Run {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }
}

impl Run {
    pub async fn of(command: &mut Command) -> Self {
        command.kill_on_drop(true).stdin(Stdio::null()).output().await.unwrap().into()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

impl Agent {
    /// `command` comes from `World::command`.
    pub fn spawn(mut command: Command, node: &str) -> Self {
        command
            .env("LASTCALL_LISTEN", "127.0.0.1:0")
            .env("LASTCALL_LOG_FORMAT", "json")
            .env("LASTCALL_LOG_LEVEL", "debug");
        let mut child = command.kill_on_drop(true).stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        let log: Arc<Mutex<Vec<String>>> = Arc::default();
        let sink = log.clone();
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                sink.lock().unwrap().push(line);
            }
        });
        Self { child, node: node.to_owned(), log }
    }

    pub fn log(&self) -> Vec<Value> {
        self.lines("")
    }

    /// The lines of the log that hold `text`, in any field.
    pub fn lines(&self, text: &str) -> Vec<Value> {
        let parse = |line: &String| serde_json::from_str(line).unwrap_or_else(|_| Value::from(line.as_str()));
        self.log.lock().unwrap().iter().filter(|line| line.contains(text)).map(parse).collect()
    }

    /// Waits for a line that holds `text`.
    pub async fn says(&self, text: &str) -> Value {
        eventually(&format!("{}'s agent says {text}", self.node), async || self.lines(text).into_iter().next()).await
    }

    /// The status and body of one of its HTTP endpoints.
    pub async fn get(&self, path: &str) -> (u16, String) {
        let url = format!("http://{}{path}", self.says("\"starting\"").await["listen"].as_str().unwrap());
        let response =
            reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap().get(url).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    pub async fn ready(self) -> Self {
        until(&format!("{}'s agent is ready", self.node), async || self.get("/readyz").await.0 == 200).await;
        self
    }

    pub fn id(&self) -> u32 {
        self.child.id().unwrap()
    }

    /// Sends a signal such as `TERM` or `KILL`, and waits for the end.
    pub async fn stop(&mut self, signal: &str) -> ExitStatus {
        tools::signal(self.id(), signal);
        self.child.wait().await.unwrap()
    }

    /// A field of `/proc/<id>/status` in MiB, such as `VmRSS` or `VmHWM`.
    pub fn memory(&self, field: &str) -> f64 {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(field)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            eprintln!("--- the end of the log of {}", self.node);
            log[log.len().saturating_sub(40)..].iter().for_each(|line| eprintln!("{line}"));
        }
    }
}
