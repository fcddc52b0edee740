//! `kvferry demo`: one handoff that works, a prefix that is reused, a handoff that breaks halfway, and
//! an engine whose cache outlives it.

use std::io::{self, Write};

use anyhow::{Context, ensure};

use super::rig::{EngineSpec, Handle, Loaded, Prompts, SidecarSpec, Worker, crash, show_size};
use crate::client::{Dense, Order, PoolKind};

const TOKENS: u32 = 2048;
const HALF: u32 = TOKENS / 2;
const BLOCK_TOKENS: u32 = 16;
const CACHE_BYTES: u64 = 160 << 20;
/// Llama-3 8B in bfloat16.
const POOL: Dense = Dense {
    layers: 32,
    heads: 8,
    block_tokens: BLOCK_TOKENS,
    cell_bytes: 512,
    num_blocks: TOKENS / BLOCK_TOKENS,
    order: Order::Lbhnc,
    tp_size: 1,
};

/// `println!`, without the panic when the reader has gone.
macro_rules! say {
    ($($text:tt)*) => { writeln!(io::stdout(), $($text)*)? };
}

#[derive(clap::Args)]
pub struct Args {
    /// Where the workers keep their pages
    #[arg(long, default_value = "host")]
    device: PoolKind,
}

pub async fn run(Args { device }: Args) -> anyhow::Result<()> {
    say!("Starting a prefill worker, a decode worker and a sidecar for each, on this machine.");
    let (prefill, decode) = (Worker::local("prefill").await?, Worker::local("decode").await?);
    let why_no_nixl = prefill.why_no_nixl().await?;
    if let Some(why) = &why_no_nixl {
        say!(
            "Running on tcp, without NIXL. {}.",
            why.replace("--nixl-library", "KVFERRY_NIXL_LIBRARY")
        );
    } else {
        say!("{}", super::nixl_exposure("loopback"));
    }
    let transport = if why_no_nixl.is_some() { "tcp" } else { "nixl" };
    let sidecar = SidecarSpec { transport: transport.into(), staging_bytes: None, cache_bytes: 0 };
    let spec = EngineSpec { device, dense: POOL, requests: 1, reuse: true };
    let engine = Some(spec);
    let (producer, consumer) = tokio::try_join!(
        prefill.start(sidecar.clone(), engine, None),
        decode.start(sidecar, None, engine)
    )?;

    say!("\n1. Decode loads a {TOKENS}-token prompt's KV cache, shaped like Llama-3 8B's.");
    let (first, _) =
        hand_off(producer, consumer, Prompts { seed: 0, tokens: BLOCK_TOKENS }).await?;
    let (load, bytes) = hand_off(producer, consumer, Prompts { seed: 1, tokens: TOKENS }).await?;
    let (seconds, connecting) = (load.time.as_secs_f64(), first.time.as_secs_f64());
    say!("   size       {} of {}, in scattered blocks", show_size(bytes), device.describe());
    say!("   time       {:.1} ms, after {:.1} ms to connect", seconds * 1e3, connecting * 1e3);
    say!("   speed      {:.2} GB/s", bytes as f64 / seconds / 1e9);
    say!("   transport  {}, fabric {}", load.transport, load.fabric);
    say!("   outcome    {}: all {bytes} bytes checked and right", load.status);

    say!(
        "\n2. A chat's next turn begins with {HALF} tokens that only decode has. Prefill fetches them."
    );
    let history = Prompts { seed: 3, tokens: HALF };
    consumer.share(history).await?;
    let fetch = producer.fetch(Prompts { tokens: TOKENS, ..history }).await?;
    let Loaded { time, status, valid_tokens: valid, failure, .. } = fetch;
    ensure!(valid == HALF, "the fetch ended as {status} with {valid} valid tokens ({failure:?})");
    let bytes = producer.check(history).await?;
    say!("   source     decode, found by the tokens alone, with no block pinned");
    say!("   time       {:.1} ms, with the lookup and connecting", time.as_secs_f64() * 1e3);
    say!("   outcome    {status} {valid} tokens: all {bytes} bytes checked and right");
    say!("   to compute only the {} new tokens", TOKENS - valid);

    say!("\n3. Decode loads another prompt while prefill is still computing it.");
    let prompts = Prompts { seed: 2, tokens: TOKENS };
    consumer.load_until(prompts, producer.offer(prompts, HALF).await?, HALF).await?;
    producer.kill().await?;
    drop(prefill);
    say!("   fault      prefill's sidecar killed, with {HALF} tokens offered and delivered");
    let load = consumer.outcomes().await?.pop().context("the load has no outcome")?;
    let Loaded { status, valid_tokens: valid, failure, .. } = load;
    let (reason, message) = failure.unwrap_or_default();
    ensure!(
        status == "recompute" && (1..TOKENS).contains(&valid),
        "the broken load ended as {status} with {valid} valid tokens ({reason}: {message})"
    );
    let bytes = consumer.check(Prompts { tokens: valid, ..prompts }).await?;
    say!("   outcome    {status}, reason {reason}");
    say!("   intact     the first {valid} tokens: all {bytes} bytes checked and right");
    say!("   to redo    only the other {} tokens", TOKENS - valid);
    drop(decode);

    say!("\n4. An engine computes {HALF} tokens beside a sidecar with a cache, and is killed.");
    let keeping = SidecarSpec {
        transport: "tcp".into(),
        staging_bytes: Some(64 << 20),
        cache_bytes: CACHE_BYTES,
    };
    let successor = EngineSpec { dense: Dense { tp_size: 2, ..POOL }, ..spec };
    let (fetch, bytes) = crash::outlive(&keeping, [spec, successor], history).await?;
    let Loaded { time, status, valid_tokens: valid, failure, .. } = fetch;
    ensure!(valid == HALF, "the fetch ended as {status} with {valid} valid tokens ({failure:?})");
    say!("   fault      SIGKILL, and a successor that has two ranks where it had one");
    say!("   time       {:.1} ms, from the sidecar's own memory", time.as_secs_f64() * 1e3);
    say!("   outcome    {status} {valid} tokens: all {bytes} bytes checked and right");
    say!("   to redo    nothing");

    say!("\nEverything has been stopped. Next, `kvferry bench` measures this machine or a link.");
    Ok(())
}

/// Returns how the load went, and the bytes that were checked.
async fn hand_off(
    producer: Handle<'_>,
    consumer: Handle<'_>,
    prompts: Prompts,
) -> anyhow::Result<(Loaded, u64)> {
    let tickets = producer.offer(prompts, prompts.tokens).await?;
    let load = consumer.load(prompts, tickets).await?.remove(0);
    Ok((load, consumer.check(prompts).await?))
}
