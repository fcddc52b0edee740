//! A worker: it starts sidecars, attaches stand-in engines to them, and does as its driver asks.
//!
//! The driver may be on another machine, so a request names no path and no address to listen on.

use std::{
    collections::HashMap,
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    time::Duration,
};

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    EngineSpec, SidecarSpec,
    engine::Engine,
    protocol::{Hello, Lines, Reply, Request, Step},
    show_size,
    sidecar::{Network, Sidecar, socket_folder},
};
use crate::memory::Room;

pub const MAX_SIDECARS: usize = 64;
/// A driver that has vanished must not keep the pools for ever.
pub const SILENCE: Duration = Duration::from_secs(900);

/// `kvferry worker`. Its standard input is a socket to its parent, who first sends the network.
pub async fn work_for_parent() -> anyhow::Result<()> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.local_addr().context("only `kvferry demo` and `kvferry bench` start a worker")?;
    socket.set_nonblocking(true)?;
    let mut lines = Lines::new(tokio::net::UnixStream::from_std(socket)?);
    // The parent reports whatever goes wrong between us.
    if let Ok(Some(network)) = lines.receive().await {
        work(lines, network).await.ok();
    }
    Ok(())
}

/// Serves one driver until it hangs up, and then stops all that it started.
pub async fn work(mut lines: Lines, network: Network) -> anyhow::Result<()> {
    let version = env!("CARGO_PKG_VERSION").into();
    lines.send(&Reply::Ok(Hello { version, available_bytes: Room::now().bytes })).await?;
    let mut sites = Sites { network, running: HashMap::new() };
    while let Some(request) =
        timeout(SILENCE, lines.receive()).await.context("it fell silent")??
    {
        let reply = timeout(SILENCE, sites.answer(request)).await.context("a step never ended")?;
        let reply = reply.map_err(|error| format!("{error:#}"));
        timeout(SILENCE, lines.send(&reply)).await.context("it stopped reading")??;
    }
    Ok(())
}

/// A sidecar and its engines.
struct Site {
    sidecar: Sidecar,
    producer: Option<Engine>,
    consumer: Option<Engine>,
}

struct Sites {
    network: Network,
    running: HashMap<u32, Site>,
}

impl Sites {
    async fn answer(&mut self, request: Request) -> anyhow::Result<Value> {
        match request {
            Request::WhyNoNixl => {
                let nixl = SidecarSpec {
                    transport: "nixl".into(),
                    staging_bytes: Some(1 << 20),
                    cache_bytes: 0,
                };
                let Err(error) = self.start(&nixl, [None, None]).await else {
                    return Ok(Value::Null);
                };
                // Any other fault shows again when a sidecar is started without NIXL.
                let said = format!("{error:#}");
                Ok(json!(said.rsplit_once("cannot work: ").map_or(said.as_str(), |(_, why)| why)))
            }
            Request::Start { sidecar, producer, consumer } => {
                let site = self.start(&sidecar, [producer, consumer]).await?;
                let pid = site.sidecar.pid();
                self.running.insert(pid, site);
                Ok(json!(pid))
            }
            Request::On(pid, step) => {
                let kills = matches!(step, Step::Kill);
                let site = self.running.get_mut(&pid).context("there is no such sidecar")?;
                let reply = site.take(step).await;
                if kills {
                    self.running.remove(&pid);
                }
                reply
            }
        }
    }

    async fn start(
        &self,
        spec: &SidecarSpec,
        [producer, consumer]: [Option<EngineSpec>; 2],
    ) -> anyhow::Result<Site> {
        ensure!(self.running.len() < MAX_SIDECARS, "a worker runs at most {MAX_SIDECARS} sidecars");
        let engines = || producer.iter().chain(&consumer);
        engines().try_for_each(EngineSpec::check)?;
        let (needed, free) = (engines().map(EngineSpec::host_bytes).sum(), Room::now().bytes);
        let (shown, shown_free) = (show_size(needed), show_size(free));
        ensure!(needed <= free, "the pools need {shown} of memory, and only {shown_free} is free");

        // Removed as soon as everything is connected, so that not even SIGKILL leaves it behind.
        let folder = socket_folder()?;
        let socket = folder.path().join("sock");
        let sidecar = Sidecar::start(&socket, spec, self.network).await?;
        let attach = async |produces, spec| match spec {
            Some(spec) => Engine::attach(&socket, produces, spec).await.map(Some),
            None => Ok(None),
        };
        Ok(Site {
            sidecar,
            producer: attach(true, producer).await?,
            consumer: attach(false, consumer).await?,
        })
    }
}

impl Site {
    async fn take(&mut self, step: Step) -> anyhow::Result<Value> {
        let pools = self.producer.iter().chain(&self.consumer).map(|e| e.spec.host_bytes()).sum();
        let producer = self.producer.as_mut().context("that sidecar has no producer");
        let consumer = self.consumer.as_mut().context("that sidecar has no consumer");
        Ok(match step {
            Step::Offer { prompts, ready } => {
                let producer = producer?;
                let tickets = producer.offer(prompts, ready).await?;
                let leases = tickets.len() * producer.spec.dense.tp_size as usize;
                self.sidecar.wait_for("the leases", |status| status.leases.len() == leases).await?;
                json!(tickets)
            }
            Step::Load { prompts, tickets } => {
                let consumer = consumer?;
                consumer.load(prompts, tickets).await?;
                json!(consumer.outcomes().await?)
            }
            Step::LoadUntil { prompts, tickets, tokens } => {
                consumer?.load(prompts, tickets).await?;
                let has_landed = |status: &crate::wire::pb::SidecarStatus| {
                    status.loads.iter().map(|load| load.valid_tokens).min() >= Some(tokens)
                };
                self.sidecar.wait_for("a load's first tokens", has_landed).await?;
                Value::Null
            }
            Step::Outcomes => json!(consumer?.outcomes().await?),
            Step::Share(prompts) => json!(consumer?.share(prompts).await?),
            Step::Fetch(prompts) => json!(producer?.fetch(prompts).await?),
            Step::Check(prompts) => json!(consumer.or(producer)?.check(prompts).await?),
            Step::Usage => json!(self.sidecar.usage(pools)?),
            Step::Kill => Value::Null,
        })
    }
}
