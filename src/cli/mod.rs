//! The command line.

mod bench;
mod config;
mod demo;
mod rig;
mod serve;
mod status;
mod values;

use std::{io::IsTerminal, process::ExitCode};

use clap::{Parser, Subcommand};
use tracing_subscriber::{EnvFilter, filter::LevelFilter};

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
    /// Show a sidecar's ranks, leases and loads; exits 0 only if it is ready
    Status(status::Args),
    /// Move a prompt's pages between two sidecars, then break a load halfway
    Demo(demo::Args),
    /// Measure handoffs on this machine, or between two
    Bench(Box<bench::Args>),
    /// A worker of `demo` or `bench`
    #[command(hide = true)]
    Worker,
}

pub fn main() -> ExitCode {
    rig::follow_parent();
    let result = config::parse::<Cli>().and_then(|cli| match cli.command {
        Command::Serve(args) => serve::run(*args),
        Command::Status(args) => block_on(status::run(args)),
        Command::Demo(args) => block_on(rig::until_signal(demo::run(args))),
        Command::Bench(args) => block_on(rig::until_signal(bench::run(*args))),
        Command::Worker => block_on(rig::until_signal(rig::work_for_parent())),
    });
    result.unwrap_or_else(|error| {
        eprintln!("kvferry: {error:#}");
        ExitCode::FAILURE
    })
}

fn block_on<T>(work: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

fn start_logging() {
    let filter = EnvFilter::builder()
        .with_default_directive(LevelFilter::INFO.into())
        .with_env_var("KVFERRY_LOG")
        .from_env_lossy();
    tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .init();
}
