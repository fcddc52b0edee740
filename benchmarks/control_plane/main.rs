//! The CPU that two real sidecars spend on sessions and messages, and their time under each lock,
//! when moving bytes costs nothing.
//!
//! Run it as `cargo bench --bench control_plane`. Each sidecar is a process of this program.

mod streamed;
mod transport;

use std::{
    env, fs,
    io::{self, BufRead, BufReader, Write},
    path::Path,
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use kvferry::{
    api::{self, Access, Sockets},
    client::{self, Dense, Order, PoolKind, Rank},
    handoff::Timing,
    memory::{Staging, cuda::Numa},
    node::{Node, Settings},
    session::Checksums,
    transport::{self as transports, AllowList, Dialler, Mode, NixlBackend, Transport},
    wire::pb,
};
use tokio::{
    net::TcpListener,
    runtime::{Builder, Handle},
};

use self::{
    streamed::Streamed,
    transport::{HARDWARE_THREAD, Hollow},
};

const LINK_RATE: f64 = 50e9;
/// Llama-3 8B, with 8,192 tokens in 1 GiB.
const SHAPE: Dense = Dense {
    layers: 32,
    heads: 8,
    block_tokens: 16,
    cell_bytes: 512,
    num_blocks: 1024,
    order: Order::Lbhnc,
    tp_size: 1,
};
/// Two loads run at once, each in its half of the pool, so that the link never waits for the next.
const AT_ONCE: u32 = 2;
const ROUNDS: usize = 5;
const LOADS_PER_ROUND: u32 = 50;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match env::args().collect::<Vec<_>>().as_slice() {
        [_, verb, method, socket] if verb == "serve" => serve(method, Path::new(socket)).await,
        _ => {
            println!(
                "| Ranges | GB/s | Cores for each 100 GB/s: producer, consumer | Part of the time under each lock: producer, consumer, peer |"
            );
            println!("|---|---|---|---|");
            measure("pulled").await?;
            measure("streamed").await
        }
    }
}

async fn serve(method: &str, socket: &Path) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let allow = Arc::new(AllowList(vec!["127.0.0.0/8".parse()?]));
    let settings = Settings {
        advertise: listener.local_addr()?.to_string().parse().ok().context("no address")?,
        also_advertise: Vec::new(),
        lease: Timing { ttl: Duration::from_secs(30), max_age: Duration::from_secs(600) },
        lookup_timeout: Duration::from_millis(200),
        slow_load: Duration::from_secs(5),
        cache_bytes: 0,
        reuse_from: Vec::new(),
        drain_timeout: Duration::ZERO,
        checksums: Checksums::Auto,
        dialler: Dialler { allow, tls: None, stall: Duration::from_secs(5) },
        transports: transports::Settings {
            is_within_host: false,
            mode: Mode::Tcp,
            staging_bytes: Staging::MIN_BYTES,
            nixl_library: None,
            nixl_backend: NixlBackend::Ucx,
            gpu_nics: Vec::new(),
            numa: Numa::default(),
        },
    };
    let hollow = Hollow::new(LINK_RATE)?;
    let transport: Arc<dyn Transport> =
        if method == "pulled" { Arc::new(hollow) } else { Arc::new(Streamed(hollow.0)) };
    let data = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let node =
        Node::with_transport(settings, Handle::current(), data.handle().clone(), Some(transport))?;
    let asked = node.clone();
    // Each line from the benchmark is answered with the metrics, on one line.
    thread::spawn(move || {
        io::stdin().lines().for_each(|_| println!("{}", asked.metrics().replace('\n', ";")));
    });
    let sockets = Sockets::bind(socket, Access { mode: 0o600, group: None })?;
    api::serve(node, &sockets, vec![listener]).await;
    Ok(())
}

struct Sidecar(Child);

impl Drop for Sidecar {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

impl Sidecar {
    async fn start(folder: &Path, method: &str, role: &str) -> Result<(Self, Rank)> {
        let socket = folder.join(role);
        let mut command = Command::new(env::current_exe()?);
        command.args(["serve", method]).arg(&socket).stdin(Stdio::piped()).stdout(Stdio::piped());
        let sidecar = Self(command.spawn()?);
        let began = Instant::now();
        while client::status(&socket).await.is_err() {
            ensure!(began.elapsed().as_secs() < 30, "a sidecar did not start");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let request = pb::Attach {
            engine_id: role.into(),
            role: role.into(),
            model: "model".into(),
            num_ranks: 1,
            layout: Some(SHAPE.describe(0, "bfloat16")),
            ..Default::default()
        };
        let rank = Rank::attach(&socket, PoolKind::Host.allocate(SHAPE.bytes())?, request).await?;
        Ok((sidecar, rank))
    }

    fn lock_seconds(&mut self, lock: &str) -> Result<f64> {
        let (ask, answer) =
            self.0.stdin.as_mut().zip(self.0.stdout.as_mut()).context("no pipes")?;
        writeln!(ask)?;
        let metrics = BufReader::new(answer).lines().next().context("no metrics")??;
        let name = format!("kvferry_lock_seconds_total{{lock=\"{lock}\"}} ");
        Ok(metrics.split(';').find_map(|line| line.strip_prefix(&name)).context(name)?.parse()?)
    }

    /// In user and kernel mode, of all its threads but the one that stands for the hardware.
    fn cpu_seconds(&self) -> Result<f64> {
        let mut nanoseconds = 0;
        for task in fs::read_dir(format!("/proc/{}/task", self.0.id()))? {
            let task = task?.path();
            if fs::read_to_string(task.join("comm"))?.trim() != HARDWARE_THREAD {
                let times = fs::read_to_string(task.join("schedstat"))?;
                nanoseconds += times.split(' ').next().unwrap_or_default().parse::<u64>()?;
            }
        }
        Ok(nanoseconds as f64 / 1e9)
    }
}

async fn hand_off(producer: &Rank, consumer: &Rank, part: u32) -> Result<()> {
    let count = SHAPE.num_blocks / AT_ONCE;
    let ticket =
        client::new_ticket("kv_producer", &[producer.address()], count * SHAPE.block_tokens);
    let blocks = vec![pb::Blocks { ids: (part * count..(part + 1) * count).collect() }];
    let (request_id, digest) = (part.to_string(), client::digest([], b""));
    let offer = pb::Offer {
        request_id: request_id.clone(),
        ticket: ticket.clone().into(),
        digest: digest.clone(),
        blocks: blocks.clone(),
        ..Default::default()
    };
    let released = producer.offer(offer).await?;
    let load = pb::Load { request_id, ticket: ticket.into(), digest, blocks, ..Default::default() };
    let outcome = consumer.load(load).await?.await;
    ensure!(outcome.status == "loaded" && outcome.transport == "hollow", "{outcome:?}");
    released.await;
    Ok(())
}

async fn measure(method: &str) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (mut sender, producer) = Sidecar::start(folder.path(), method, "kv_producer").await?;
    let (mut receiver, consumer) = Sidecar::start(folder.path(), method, "kv_consumer").await?;
    hand_off(&producer, &consumer, 0).await?;
    let mut seconds_so_far = || {
        anyhow::Ok([
            sender.cpu_seconds()?,
            receiver.cpu_seconds()?,
            sender.lock_seconds("producer")?,
            receiver.lock_seconds("consumer")?,
            receiver.lock_seconds("peers")?,
        ])
    };
    let gigabytes = (SHAPE.bytes() * u64::from(LOADS_PER_ROUND)) as f64 / 1e9;
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let (before, began) = (seconds_so_far()?, Instant::now());
        let in_turn = async |part| {
            for _ in 0..LOADS_PER_ROUND {
                hand_off(&producer, &consumer, part).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..AT_ONCE).map(in_turn)).await?;
        let (rate, after) = (gigabytes / began.elapsed().as_secs_f64(), seconds_so_far()?);
        let per_gigabyte: [f64; 5] = std::array::from_fn(|at| (after[at] - before[at]) / gigabytes);
        rounds.push((per_gigabyte, rate));
    }
    rounds.sort_by(|(a, _), (b, _)| (a[0] + a[1]).total_cmp(&(b[0] + b[1])));
    let ([sending, receiving, locks @ ..], rate) = rounds[ROUNDS / 2];
    // The locks' times are scaled to the link's whole rate, which the run may fall short of.
    let locks = locks.map(|seconds| format!("{:.3}", seconds * LINK_RATE / 1e9)).join(", ");
    println!(
        "| {method} | {rate:.1} | {:.2}, {:.2} | {locks} |",
        sending * 100.0,
        receiving * 100.0
    );
    Ok(())
}
