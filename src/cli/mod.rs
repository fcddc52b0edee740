//! The command line.

mod cache;
mod config;
mod doctor;
mod drain;
mod limits;
mod log_queue;
mod logging;
mod output;
mod peering;
mod release;
mod run;
mod serve;
mod sockets;
mod status;
mod traces;

use std::{path::PathBuf, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand};

use crate::{
    tools::{bench, demo, rig},
    transport::{NixlBackend, nixl},
};

/// Moves KV-cache pages from prefill engines to decode engines.
#[derive(Parser)]
#[command(name = "kvferry", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the sidecar
    Serve(Box<serve::Args>),
    /// Run a sidecar and an engine together, and exit with the engine's status
    Run(Box<run::Args>),
    /// The parent of the engine under `run`
    #[command(hide = true)]
    Keep(run::keeper::Args),
    /// Show each sidecar's ranks, leases and loads; exits 0 only if all are ready
    Status(status::Args),
    /// Let a sidecar's engines finish their work, without ending it
    Drain(drain::Args),
    /// Empty a sidecar's cache
    Cache(cache::Args),
    /// Move a prompt's pages between two sidecars, break a load halfway, and outlive an engine
    Demo(demo::Args),
    /// Measure handoffs on this machine, or between two
    Bench(Box<bench::Args>),
    /// A worker of `demo` or `bench`
    #[command(hide = true)]
    Worker,
    /// The engine that `demo` kills
    #[command(hide = true, name = rig::crash::COMMAND)]
    ShareAndWait(rig::crash::Args),
    /// A sidecar's trial of NIXL
    #[command(hide = true, name = nixl::TRIAL_COMMAND)]
    TryNixl { backend: NixlBackend, library: PathBuf },
    /// End a ticket's leases without loading it
    Release(release::Args),
    /// Check this machine, and the path to a peer; exits 1 if a check fails
    Doctor(Box<doctor::Args>),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    // A trial inherits its sidecar's order to follow a parent, which is not the trial's own.
    if std::env::args_os().nth(1).is_none_or(|command| command != nixl::TRIAL_COMMAND) {
        rig::follow_parent();
    }
    let result =
        config::parse::<Cli>(&run::OWN_SETTINGS).and_then(|(cli, flags)| match cli.command {
            Command::Serve(args) => serve::run(*args),
            Command::Run(args) => block_on(run::run(*args, flags)),
            Command::Keep(args) => block_on(run::keeper::run(args)),
            Command::Status(args) => block_on(status::run(args)),
            Command::Drain(args) => block_on(drain::run(args)),
            Command::Cache(args) => block_on(cache::run(args)),
            Command::Demo(args) => block_on(rig::until_signal(demo::run(args))),
            Command::Bench(args) => block_on(rig::until_signal(bench::run(*args))),
            Command::Worker => block_on(rig::until_signal(rig::work_for_parent())),
            Command::ShareAndWait(args) => {
                block_on(rig::until_signal(rig::crash::share_and_wait(args)))
            }
            Command::TryNixl { backend, library } => nixl::try_and_exit(&library, backend),
            Command::Release(args) => block_on(release::run(args)),
            Command::Doctor(args) => doctor::run(*args),
            Command::Completions { shell } => completions(shell),
        });
    result.unwrap_or_else(|error| {
        if output::has_lost_its_reader(&error) {
            return ExitCode::SUCCESS;
        }
        output::complain(&error);
        ExitCode::FAILURE
    })
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kvferry", &mut script);
    output::print(script)?;
    Ok(ExitCode::SUCCESS)
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
