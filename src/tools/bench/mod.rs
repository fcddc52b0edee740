//! `kvferry bench`.
//!
//! Each case has sidecars of its own, so their CPU and memory are that case's alone. All are started
//! first and then take turns, a round each, so that a change in the machine's load touches them alike.

mod cases;
mod report;

use std::io::{self, IsTerminal, Write};

use anyhow::{Context, ensure};
use ipnet::IpNet;

use self::{
    cases::{Case, Sides, Sweep, Transport, name},
    report::{Report, Round, Row},
};
use super::rig::{self, Handle, Prompts, SidecarSpec, Worker, show_size};
use crate::{client::PoolKind, transport::AllowList, values};

/// Allowed for each sidecar beside its pools, when checking that a run fits in memory.
const SIDECAR_BYTES: u64 = 32 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Be the producer for a `bench --connect` on another machine, which chooses the cases
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["connect", "Sweep", "rounds", "json", "device", "staging_size"])]
    serve: Option<String>,
    /// With --serve: a network that the other machine may be in; repeatable
    #[arg(long, env = "KVFERRY_PEER_ALLOW", default_value = "127.0.0.0/8,::1/128", value_name = "CIDR", value_delimiter = ',', value_parser = values::network)]
    peer_allow: Vec<IpNet>,
    /// Load from the `bench --serve` at this address
    #[arg(long, value_name = "HOST:PORT")]
    connect: Option<String>,
    /// Timed rounds of each case, after one that warms up
    #[arg(long, default_value = "11", value_name = "N", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    rounds: u32,
    /// Where the pools are
    #[arg(long, default_value = "host")]
    device: PoolKind,
    /// The sidecars' --staging-size [default: that of `serve`]
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    staging_size: Option<u64>,
    /// Print JSON in place of the table
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sweep: Sweep,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    if let Some(address) = &args.serve {
        return rig::serve(address, AllowList(args.peer_allow)).await;
    }
    ensure!(
        args.connect.is_none() || !args.sweep.transport.contains(&Transport::Local),
        "--transport local stays on one machine; leave it out, or leave out --connect"
    );
    // A mistake in the lists should show before anything is started.
    args.sweep.cases(&args.sweep.transport, args.device)?;
    let (producer, consumer) = match &args.connect {
        Some(address) => Worker::across(address).await?,
        None => (Worker::local("the producer").await?, Worker::local("the consumer").await?),
    };
    let workers = Sides { producer, consumer };
    let cases = args.sweep.cases(&transports(&args, &workers).await?, args.device)?;
    ensure_room(&args, &cases, &workers)?;
    if cases.iter().any(|case| case.transport == Transport::Nixl) {
        let towards = |address| format!("the interface that leads to {address}");
        note!("{}", super::nixl_exposure(args.connect.as_ref().map_or("loopback".into(), towards)));
    }

    let progress = Progress { is_live: io::stderr().is_terminal() };
    let mut trials = Vec::new();
    for (case, number) in cases.iter().zip(1..) {
        progress.show(format_args!("starting case {number} of {}", cases.len()));
        let trial = Trial::start(&args, *case, &workers).await;
        trials.push(trial.with_context(|| format!("--transport {}", name(case.transport)))?);
    }
    for round in 0..=args.rounds {
        match round {
            0 => progress.show(format_args!("warming up")),
            _ => progress.show(format_args!("round {round} of {}", args.rounds)),
        }
        // No case is always the first.
        for turn in 0..trials.len() {
            let trial = &mut trials[(turn + round as usize) % cases.len()];
            let result = trial.round(round.into()).await;
            let result = result.with_context(|| format!("over {}", name(trial.case.transport)))?;
            trial.rounds.extend((round > 0).then_some(result));
        }
    }
    drop(progress);

    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        device: args.device,
        peer: args.connect,
        rounds: args.rounds,
        cases: trials.iter().map(|trial| Row::new(&trial.case, &trial.rounds)).collect(),
    };
    let text = if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// Those that were asked for, or else all that can run.
async fn transports(args: &Args, workers: &Sides<Worker>) -> anyhow::Result<Vec<Transport>> {
    if !args.sweep.transport.is_empty() {
        return Ok(args.sweep.transport.clone());
    }
    let (there, here) =
        tokio::try_join!(workers.producer.why_no_nixl(), workers.consumer.why_no_nixl())?;
    let mut transports = Vec::from_iter(args.connect.is_none().then_some(Transport::Local));
    transports.push(Transport::Tcp);
    match (here, there) {
        (Some(why), _) => note!("Leaving out nixl. {why}."),
        (_, Some(why)) => note!("Leaving out nixl. On the serving machine, {why}."),
        (None, None) => transports.push(Transport::Nixl),
    }
    Ok(transports)
}

fn ensure_room(args: &Args, cases: &[Case], workers: &Sides<Worker>) -> anyhow::Result<()> {
    let (mut there, mut here) = (0u64, 0u64);
    for engines in cases.iter().map(|case| case.engines(args.device)) {
        there = there.saturating_add(engines.producer.host_bytes() + SIDECAR_BYTES);
        here = here.saturating_add(engines.consumer.host_bytes() + SIDECAR_BYTES);
    }
    if args.connect.is_none() {
        here = here.saturating_add(std::mem::take(&mut there));
    }
    let machines = [(here, &workers.consumer, "this"), (there, &workers.producer, "the serving")];
    for (needed, worker, machine) in machines {
        ensure!(
            needed <= worker.available_bytes,
            "these cases need {} of memory on {machine} machine, which has {} free; use fewer \
             cases, --tokens or --concurrency",
            show_size(needed),
            show_size(worker.available_bytes)
        );
    }
    Ok(())
}

/// A case, running.
struct Trial<'a> {
    case: Case,
    sidecars: Sides<Handle<'a>>,
    rounds: Vec<Round>,
}

impl<'a> Trial<'a> {
    async fn start(args: &Args, case: Case, workers: &'a Sides<Worker>) -> anyhow::Result<Self> {
        let engines = case.engines(args.device);
        let (offers, loads) = (Some(engines.producer), Some(engines.consumer));
        let spec = |mode| SidecarSpec {
            transport: name(mode),
            staging_bytes: args.staging_size,
            cache_bytes: 0,
        };
        let (producer, consumer) = match case.transport {
            Transport::Local => {
                let both = workers.consumer.start(spec(Transport::Tcp), offers, loads).await?;
                (both, both)
            }
            mode => tokio::try_join!(
                workers.producer.start(spec(mode), offers, None),
                workers.consumer.start(spec(mode), None, loads)
            )?,
        };
        Ok(Self { case, sidecars: Sides { producer, consumer }, rounds: Vec::new() })
    }

    /// Each `seed` makes other bytes, so those of an earlier round cannot pass the check.
    async fn round(&self, seed: u64) -> anyhow::Result<Round> {
        let Sides { producer, consumer } = self.sidecars;
        let prompts = Prompts { seed, tokens: self.case.tokens };
        let tickets = producer.offer(prompts, prompts.tokens).await?;
        // With `local` both are one sidecar, and the second answer adds nothing to the first.
        let usage = async || anyhow::Ok((producer.usage().await?, consumer.usage().await?));
        usage().await?;
        let loads = consumer.load(prompts, tickets).await?;
        let (there, here) = usage().await?;
        Ok(Round {
            loads,
            bytes: consumer.check(prompts).await?,
            cpu_seconds: there.cpu_seconds + here.cpu_seconds,
            peak_bytes: Sides { producer: there.peak_bytes, consumer: here.peak_bytes },
        })
    }
}

/// One line that is rewritten on a terminal, and a line for each step elsewhere.
struct Progress {
    is_live: bool,
}

impl Progress {
    const ERASE: &str = "\r\x1b[K";

    fn show(&self, step: std::fmt::Arguments) {
        let (before, after) = if self.is_live { (Self::ERASE, "") } else { ("", "\n") };
        write!(io::stderr(), "{before}{step}{after}").ok();
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.is_live.then(|| self.show(format_args!("")));
    }
}
