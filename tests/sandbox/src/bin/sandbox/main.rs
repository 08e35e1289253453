//! The demo, the benchmark, and the simulated AWS as a server.

#![allow(clippy::unwrap_used)]

mod bench;
mod demo;
mod serve;
mod timeline;

use std::path::PathBuf;
use std::process::{Command, Stdio};

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

#[derive(Parser)]
#[command(about = "Runs lastcall against a real Kubernetes control plane and a simulated AWS")]
enum Mode {
    /// Scale a busy node in, and show what the agent does beside what plain eviction does
    Demo {
        /// Also draw the drain's timeline into this SVG file
        #[arg(long, value_name = "FILE")]
        picture: Option<PathBuf>,
    },
    /// Time the release build, beside `kubectl drain` where that applies
    Bench {
        /// Only these scenarios
        only: Vec<String>,
        #[arg(long, default_value_t = 5)]
        runs: usize,
        /// Time this binary rather than building one
        #[arg(long)]
        binary: Option<PathBuf>,
    },
    /// Serve the simulated AWS alone, with an API that plays the account's owner
    Serve {
        #[arg(long)]
        listen: String,
        #[arg(long)]
        control: String,
    },
}

#[tokio::main]
async fn main() {
    match Mode::parse() {
        Mode::Demo { picture } => {
            demo::run(&build_agent(&["build", "--bin=lastcall"], "debug"), picture.as_deref()).await
        }
        Mode::Bench { only, runs, binary } => {
            let selected =
                bench::select(&only).unwrap_or_else(|why| Mode::command().error(ErrorKind::InvalidValue, why).exit());
            let binary =
                binary.map_or_else(|| build_agent(&["static"], "release"), |path| path.canonicalize().unwrap());
            bench::run(&binary, &selected, runs.max(1)).await
        }
        Mode::Serve { listen, control } => serve::run(&listen, &control).await,
    }
}

fn build_agent(arguments: &[&str], profile: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.current_dir(sandbox::tools::checkout()).args(arguments);
    // What `cargo run` set for this program would make build scripts run again.
    for (name, _) in
        std::env::vars().filter(|(name, _)| name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST"))
    {
        cargo.env_remove(name);
    }
    sandbox::tools::run(cargo.stderr(Stdio::inherit()));
    let own = std::env::current_exe().expect("this program has a path");
    own.ancestors().nth(2).expect("it is in the target folder").join(profile).join("lastcall")
}
