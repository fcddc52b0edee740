//! A transport that takes as long as RDMA between busy GPUs would, and moves no byte.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use futures_util::{FutureExt, future::BoxFuture};
use kvferry::{
    handoff::{Device, Failure, Ledger, Reason, SlotId},
    memory::Staging,
    session::{ConnectError, Fabric, PathTraits, Scope, SlotTable, TransportInfo},
    transport::{
        ConnectionState, Destination, Endpoint, Incoming, Outgoing, Server, SlotServer, Transport,
        pull_traits,
        steps::{Gathered, PullReceiver, PullSender, Receiver, Reclaimed, Sender, Step},
    },
};
use tokio::sync::oneshot;

/// The hardware's thread, whose CPU time is not the control plane's.
pub const HARDWARE_THREAD: &str = "hardware";
/// A copy ends with the engine's time slice.
const SLICE: Duration = Duration::from_millis(2);
/// As often as the NIXL thread looks for reads that have ended.
const POLL: Duration = Duration::from_micros(100);

/// Stands for the NIXL thread and the GPU's lanes: it ends each step at its time.
fn run_hardware(alarms: &mpsc::Receiver<(Instant, oneshot::Sender<()>)>) {
    let mut waiting = BTreeMap::new();
    for number in 0u64.. {
        let alarm = if waiting.is_empty() { alarms.recv().ok() } else { alarms.try_recv().ok() };
        if let Some((when, alarm)) = alarm {
            waiting.insert((when, number), alarm);
            continue;
        }
        thread::sleep(POLL);
        let later = waiting.split_off(&(Instant::now(), 0));
        std::mem::replace(&mut waiting, later).into_values().for_each(|alarm| _ = alarm.send(()));
    }
}

#[derive(Clone)]
pub struct Hollow(pub Arc<Hardware>);

pub struct Hardware {
    /// In bytes a second.
    rate: f64,
    epoch: Instant,
    link_free: Mutex<Instant>,
    alarms: mpsc::Sender<(Instant, oneshot::Sender<()>)>,
}

impl Hollow {
    pub fn new(rate: f64) -> std::io::Result<Self> {
        let (alarms, due) = mpsc::channel();
        thread::Builder::new().name(HARDWARE_THREAD.into()).spawn(move || run_hardware(&due))?;
        let epoch = Instant::now();
        Ok(Self(Arc::new(Hardware { rate, epoch, link_free: Mutex::new(epoch), alarms })))
    }
}

impl Hardware {
    async fn wait_until(&self, when: Instant) {
        let (alarm, rung) = oneshot::channel();
        self.alarms.send((when, alarm)).ok();
        rung.await.ok();
    }

    async fn copy(&self) {
        let slices = self.epoch.elapsed().div_duration_f64(SLICE).ceil();
        self.wait_until(self.epoch + SLICE.mul_f64(slices)).await;
    }

    pub async fn read(&self, bytes: u64) {
        let ends = {
            let mut free = self.link_free.lock().unwrap();
            *free = Instant::now().max(*free) + Duration::from_secs_f64(bytes as f64 / self.rate);
            *free
        };
        self.wait_until(ends).await;
    }
}

impl Transport for Hollow {
    fn info(&self) -> TransportInfo {
        TransportInfo { name: "hollow", scope: Scope::Devices }
    }

    fn connect(&self, _: Destination) -> BoxFuture<'_, Result<Arc<dyn Endpoint>, ConnectError>> {
        Box::pin(async { Ok(Arc::new(self.clone()) as _) })
    }

    fn server(self: Arc<Self>) -> Server {
        Server::Slots(self)
    }
}

impl SlotServer for Hollow {
    fn slots(&self, _: &Device) -> Result<SlotTable, Failure> {
        Err(Reason::TransportError.because("the benchmark's transport has no memory"))
    }

    fn serve(
        &self,
        outgoing: Outgoing,
        _: Option<(SlotTable, SlotId)>,
        _: &ConnectionState,
    ) -> Result<Sender, Failure> {
        let bytes = outgoing.fetch.bytes();
        Ok(Sender::Pull(Arc::new(Chunk { hardware: self.0.clone(), bytes })))
    }
}

impl Endpoint for Hollow {
    /// Those of NIXL between two GPUs, with the default staging.
    fn traits(&self) -> PathTraits {
        let (chunk, slots) = Staging::cut(parse_size::parse_size(Staging::DEFAULT_SIZE).unwrap());
        let gpu = "GPU-00000000-0000-0000-0000-000000000000".parse().unwrap();
        let share = Ledger::for_gpu((0..slots).map(SlotId)).share();
        pull_traits(Fabric::Rdma, [&gpu; 2], chunk, share)
    }

    fn fetch(self: Arc<Self>, incoming: Incoming) -> Receiver {
        Receiver::Pull(Arc::new(Chunk { hardware: self.0.clone(), bytes: incoming.fetch.bytes() }))
    }
}

struct Chunk {
    hardware: Arc<Hardware>,
    bytes: u64,
}

impl PullReceiver for Chunk {
    fn reserve(self: Arc<Self>) -> Step<SlotId> {
        Box::pin(async { Ok(SlotId(0)) })
    }

    fn read(self: Arc<Self>, _: SlotId) -> Step {
        Box::pin(async move { self.hardware.read(self.bytes).map(Ok).await })
    }

    fn scatter(self: Arc<Self>, _: u32) -> Step {
        Box::pin(async move { self.hardware.copy().map(Ok).await })
    }

    fn reclaimed(&self) -> Reclaimed {
        Box::pin(std::future::pending())
    }
}

impl PullSender for Chunk {
    fn gather(self: Arc<Self>) -> Step<Gathered> {
        Box::pin(async move {
            self.hardware.copy().await;
            Ok(Gathered { slot: SlotId(0), checksum: 0 })
        })
    }

    fn reclaimed(&self) -> Reclaimed {
        Box::pin(std::future::pending())
    }
}
