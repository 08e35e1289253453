//! moto, an emulator of AWS that is independent of our simulator. It has no IMDS, runs no hooks and drains no target.

use std::process::Stdio;

use serde_json::Value;
use tokio::process::{Child, Command};

use crate::{Run, free_port, tools, until};

pub struct Moto {
    pub url: String,
    /// Python, with boto3.
    script: &'static str,
    _server: Child,
}

impl Moto {
    pub async fn start(script: &'static str) -> Self {
        let (mut server, port) = (Command::new(tools::moto()), free_port());
        server.env_clear().args(["-H", "127.0.0.1", "-p", &port.to_string()]);
        let _server = server.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
        until("moto listens", async || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
        Self { url: format!("http://127.0.0.1:{port}"), script, _server }
    }

    /// Runs the script with the server's URL and these arguments, and returns the JSON that it prints.
    pub async fn step(&self, arguments: &[&str]) -> Value {
        let mut python = Command::new(tools::moto().with_file_name("python"));
        python.env_clear().env("AWS_EC2_METADATA_DISABLED", "true");
        Run::of(python.args(["-c", self.script, &self.url]).args(arguments)).await.json()
    }
}
