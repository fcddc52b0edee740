//! A real handoff between two workers and two sidecars of doctor's own, with every byte checked.

use std::{
    env,
    ffi::{OsStr, OsString},
};

use super::{
    finding::{Finding, Verdict, ok},
    gpus::{self, Gpu},
};
use crate::{
    cli::peering,
    client::{Dense, Order, PoolKind},
    session::Fabric,
    tools::rig::{EngineSpec, Loaded, Prompts, SidecarSpec, Worker, show_size},
    transport::{
        Mode, NixlBackend,
        nixl::{devices_on, has_rdma},
        topology::{Nic, Topology},
    },
};

/// One block is 2 MiB, as it is for Llama-3 8B in bfloat16.
const POOL: Dense = Dense {
    layers: 32,
    heads: 8,
    block_tokens: 16,
    cell_bytes: 512,
    num_blocks: 1,
    order: Order::Lbhnc,
    tp_size: 1,
};
/// The most staging, which is also twice the pages that move. In a pod it comes on top of the running
/// sidecar's memory. A GPU gets enough for slots of the full size.
const STAGING_ON_GPU: u64 = 256 << 20;
const STAGING_ON_HOST: u64 = 32 << 20;

/// With no GPU, it moves host pages. `given_tls` is `UCX_TLS` as the user has set it, and
/// `interfaces` are those that doctor's own NIXL has opened.
pub(super) async fn check(
    args: &peering::Args,
    gpu: Option<&Gpu>,
    given_tls: Option<&OsStr>,
    interfaces: &[String],
) -> Finding {
    let name = gpu.map_or("host".into(), |gpu| format!("GPU {}", gpu.place.ordinal));
    let mut variables = variables(args, gpu);
    // They take the way that another machine would have, unless that would leave them none.
    let needs_ipc = args.transport == Mode::Rdma && !has_rdma(interfaces);
    let tls = given_tls.or((!needs_ipc).then_some("^sm,cuda_ipc".as_ref()));
    // Doctor has changed its own copy of the variable, which they must not inherit.
    variables.extend(tls.map(|tls| ("UCX_TLS", tls.into())));
    if args.transport == Mode::Nixl && !devices_on(Fabric::Tcp, interfaces).is_empty() {
        // They listen on loopback, and would inherit what confines doctor to other interfaces.
        let devices = [devices_on(Fabric::Rdma, interfaces), vec!["lo".into()]].concat();
        variables.push(("UCX_NET_DEVICES", devices.join(",").into()));
        variables.push(("UCX_TCP_AF_PRIO", "inet".into()));
    }
    let (load, bytes) = match hand_off(args, gpu, &variables).await {
        Ok(moved) => moved,
        Err(error) => return Verdict::Fail.explained("transfer", &format!("{name}: {error:#}")),
    };
    let Loaded { transport, fabric, time, .. } = load;
    let limit = match gpu {
        Some(gpu) => gpu.limit(&fabric),
        None => {
            let mut nics = Topology::of_this_machine().nics;
            nics.retain(Nic::is_usable);
            gpus::limit(&nics, &fabric)
        }
    };
    let (size, speed) = (show_size(bytes), bytes as f64 / time.as_secs_f64() / 1e9);
    let moved = format!("{size} right, by {transport} over {fabric} at {speed:.2} GB/s");
    ok("transfer", format!("{name}: {moved}; between machines its limit is {limit}"))
}

/// What gives the two sidecars these settings.
fn variables(args: &peering::Args, gpu: Option<&Gpu>) -> Vec<(&'static str, OsString)> {
    let mut variables = vec![
        ("KVFERRY_NIXL_BACKEND", args.nixl_backend.to_string().into()),
        ("KVFERRY_NUMA", format!("{:?}", args.numa).into()),
    ];
    variables.extend(args.nixl_library.clone().map(|path| ("KVFERRY_NIXL_LIBRARY", path.into())));
    if tempfile::tempfile().is_err() {
        // A pod's root is often read-only, and the sidecars need a folder for their sockets.
        variables.push(("TMPDIR", "/dev/shm".into()));
    }
    let mut rule = "auto".into();
    if let Some(Gpu { place, assignment, .. }) = gpu {
        let visible = env::var("CUDA_VISIBLE_DEVICES").unwrap_or_default();
        let entry = visible.split(',').nth(place.ordinal as usize).filter(|one| !one.is_empty());
        let entry = entry.map_or(place.ordinal.to_string(), String::from);
        variables.push(("CUDA_VISIBLE_DEVICES", entry.into()));
        // They see only this GPU, and might choose otherwise than a sidecar that sees them all.
        if args.nixl_backend == NixlBackend::Ucx && !assignment.nics.is_empty() {
            rule = format!("{}={}", place.pci, assignment.names().join("+"));
        }
    }
    variables.push(("KVFERRY_GPU_NICS", rule.into()));
    variables
}

/// Returns how the load went, and the bytes that were checked.
async fn hand_off(
    args: &peering::Args,
    gpu: Option<&Gpu>,
    variables: &[(&str, OsString)],
) -> anyhow::Result<(Loaded, u64)> {
    let (device, most) = match gpu {
        Some(_) => (PoolKind::Cuda, STAGING_ON_GPU),
        None => (PoolKind::Host, STAGING_ON_HOST),
    };
    let staging = args.staging_size.min(most);
    let num_blocks = (staging / 2 / POOL.bytes()).max(1) as u32;
    let engine =
        Some(EngineSpec { device, dense: Dense { num_blocks, ..POOL }, requests: 1, reuse: false });
    // These sidecars have no TLS to keep them off the fabric.
    let transport = if args.avoids_fabric() { Mode::Tcp } else { args.transport };
    let sidecar = SidecarSpec {
        transport: transport.to_string(),
        staging_bytes: Some(staging),
        cache_bytes: 0,
    };
    let prefill = Worker::local_with("the producer", variables).await?;
    let decode = Worker::local_with("the consumer", variables).await?;
    let (producer, consumer) = tokio::try_join!(
        prefill.start(sidecar.clone(), engine, None),
        decode.start(sidecar, None, engine)
    )?;
    let round = async |prompts: Prompts| {
        let tickets = producer.offer(prompts, prompts.tokens).await?;
        let load = consumer.load(prompts, tickets).await?.remove(0);
        anyhow::Ok((load, consumer.check(prompts).await?))
    };
    // The first load pays for connecting.
    round(Prompts { seed: 0, tokens: 1 }).await?;
    round(Prompts { seed: 1, tokens: num_blocks * POOL.block_tokens }).await
}
