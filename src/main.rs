use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use lastcall::commands::{self, Mistake};
use lastcall::config::cli::{AgentSettings, Cli, Command, ConsulCommand, Settings};
use lastcall::config::{Config, GateConfig, Logging};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Cli::parse().command).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(if error.is::<Mistake>() { 2 } else { 3 })
        }
    }
}

/// Returns whether all is well.
async fn run(command: Command) -> Result<bool> {
    let no_agent = AgentSettings::default();
    match command {
        Command::Run { settings, agent } => {
            let config = configure(&settings, &agent)?;
            start_logging(config.logging);
            Box::pin(lastcall::agent::run(config)).await.map(|()| true)
        }
        Command::Gate(settings) => {
            let config = GateConfig::read(&settings).map_err(bad_settings)?;
            start_logging(config.logging);
            Box::pin(lastcall::gate::run(config)).await.map(|()| true)
        }
        Command::Check { remote, output, settings } => {
            Box::pin(commands::check::run(configure(&settings, &no_agent)?, remote, output.format)).await
        }
        Command::Plan { node, notice, output, settings } => {
            Box::pin(commands::plan::run(configure(&settings, &no_agent)?, &node, notice, output.format)).await
        }
        Command::IamPolicy { cluster, partition, settings } => {
            Box::pin(commands::iam_policy::run(configure(&settings, &no_agent)?, &cluster, partition)).await
        }
        Command::Drain { nodes, selector, max_unavailable, timeout, output } => {
            Box::pin(commands::drain::run(&nodes, selector.as_deref(), max_unavailable, timeout, output.format)).await
        }
        Command::Undrain { nodes, all: _, timeout, output } => {
            Box::pin(commands::undrain::run(
                configure(&Settings::default(), &no_agent)?,
                &nodes,
                timeout,
                output.format,
            ))
            .await
        }
        Command::Status { selector, all, output } => {
            Box::pin(commands::status::run(selector.as_deref(), all, output.format)).await
        }
        Command::Consul(ConsulCommand::Prune { yes, output }) => {
            Box::pin(commands::prune::run(configure(&Settings::default(), &no_agent)?, yes, output.format)).await
        }
        Command::Completions { shell } => {
            commands::completions(shell);
            Ok(true)
        }
    }
}

fn configure(settings: &Settings, agent: &AgentSettings) -> Result<Config, Mistake> {
    Config::read(settings, agent, |name| std::env::var(name).ok()).map_err(bad_settings)
}

fn bad_settings(mistakes: Vec<String>) -> Mistake {
    Mistake(format!("bad settings:\n  {}", mistakes.join("\n  ")))
}

/// Only our own lines: a library's may hold a URL or a whole object.
fn start_logging(logging: Logging) {
    let ours = Targets::new().with_target("lastcall", logging.level).with_target("aws_config", Level::ERROR);
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(std::io::stderr);
    let lines = if logging.as_json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
    tracing_subscriber::registry().with(lines).with(ours).init();
}
