use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches};
use lastcall::config::cli::{AgentSettings, Cli, Command, ConsulCommand, Settings};
use lastcall::config::{Config, GateConfig, bad_settings, read_access};
use lastcall::model::Mistake;
use lastcall::{commands, logging};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(parse()).await {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::from(1),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(if error.is::<Mistake>() { 2 } else { 3 })
        }
    }
}

/// kubectl runs a plugin by the name `kubectl-lastcall`.
fn parse() -> Cli {
    let is_plugin = std::env::args_os().next().is_some_and(|path| path.to_string_lossy().ends_with("kubectl-lastcall"));
    let command = if is_plugin { Cli::command().bin_name("kubectl lastcall") } else { Cli::command() };
    Cli::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

/// Returns whether all is well.
async fn run(Cli { command, cluster }: Cli) -> Result<bool> {
    let access = &read_access(&cluster).map_err(bad_settings)?;
    let configure = |settings: &Settings| Config::from_environment(settings, &AgentSettings::default());
    match command {
        Command::Run { settings, agent } => {
            let config = Config::from_environment(&settings, &agent)?;
            logging::start(config.logging);
            Box::pin(lastcall::agent::run(config, access)).await.map(|()| true)
        }
        Command::Gate(settings) => {
            let config = GateConfig::read(&settings).map_err(bad_settings)?;
            logging::start(config.logging);
            Box::pin(lastcall::gate::run(config, access)).await.map(|()| true)
        }
        Command::Setup(arguments) => {
            configure(&arguments.settings())?;
            Box::pin(commands::setup::run(access, &arguments)).await
        }
        Command::Migrate { file, output } => commands::migrate::run(&file, output.format),
        Command::Check { remote, output, settings } => {
            Box::pin(commands::check::run(configure(&settings)?, &settings, access, remote, output.format)).await
        }
        Command::Plan { node, notice, output, settings } => {
            configure(&settings)?;
            Box::pin(commands::plan::run(&settings, access, &node, notice, output.format)).await
        }
        Command::IamPolicy { cluster, partition, settings } => {
            Box::pin(commands::iam_policy::run(configure(&settings)?, access, &cluster, partition)).await
        }
        Command::Drain(arguments) => Box::pin(commands::drain::run(access, &arguments)).await,
        Command::Undrain { nodes, all: _, timeout, output } => {
            let config = configure(&Settings::default())?;
            Box::pin(commands::undrain::run(config, access, &nodes, timeout, output.format)).await
        }
        Command::Pause { nodes, output } => Box::pin(commands::pause::pause(access, &nodes, output.format)).await,
        Command::Resume { nodes, all, output } => {
            Box::pin(commands::pause::resume(access, &nodes, all, output.format)).await
        }
        Command::Status(arguments) => Box::pin(commands::status::run(access, &arguments)).await,
        Command::History { node, output } => {
            Box::pin(commands::history::run(access, node.as_deref(), output.format)).await
        }
        Command::Consul(ConsulCommand::Prune { yes, output }) => {
            Box::pin(commands::prune::run(configure(&Settings::default())?, yes, output.format)).await
        }
        Command::Completions { shell } => {
            commands::completions(shell);
            Ok(true)
        }
    }
}
