//! The Rust client's end points, through a real sidecar.

use std::{path::Path, sync::Arc, time::Duration};

use kvferry::{
    client::{self, Dense, Order, Pool, PoolKind, Rank},
    wire::pb,
};
use tokio::{process::Command, time::sleep};

/// The first layer has full attention, and the second a window of two blocks.
const DENSE: Dense = Dense {
    layers: 2,
    heads: 1,
    block_tokens: 16,
    cell_bytes: 8,
    num_blocks: 8,
    order: Order::Lbhnc,
    tp_size: 1,
};
const BLOCK_BYTES: usize = 16 * 8;
const TOKENS: u32 = 64;

async fn attach(socket: &Path, engine_id: &str) -> (Rank, Arc<dyn Pool>) {
    let mut layout = DENSE.describe(0, "raw");
    let layers = layout.groups[0].layers.split_off(1);
    let kind = pb::group::Kind::Window.into();
    layout.groups.push(pb::Group { kind, window_tokens: 32, layers, ..layout.groups[0].clone() });
    let request = pb::Attach {
        engine_id: engine_id.into(),
        role: "kv_both".into(),
        model: "stand-in".into(),
        on_load_failure: "recompute".into(),
        num_ranks: 1,
        layout: Some(layout),
        reuse: [0, 1].map(|id_space| pb::GroupReuse { left_out: false, id_space }).into(),
        ..Default::default()
    };
    let pool = PoolKind::Host.allocate(DENSE.bytes()).unwrap();
    (Rank::attach_with_reuse(socket, pool.clone(), request).await.unwrap(), pool)
}

fn lists(full: &[u32], window: &[u32]) -> Vec<pb::Blocks> {
    [full, window].map(|ids| pb::Blocks { ids: ids.into() }).into()
}

#[tokio::test]
async fn an_end_point_is_fetched_until_one_of_its_own_blocks_is_evicted() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("sidecar.sock");
    let mut serve = Command::new(env!("CARGO_BIN_EXE_kvferry"));
    serve.args(["serve", "--transport", "tcp", "--listen", "127.0.0.1:0", "--socket"]).arg(&socket);
    let mut sidecar = serve.kill_on_drop(true).spawn().unwrap();
    while client::status(&socket).await.is_err() {
        assert!(sidecar.try_wait().unwrap().is_none(), "the sidecar did not start");
        sleep(Duration::from_millis(5)).await;
    }
    let ((source, theirs), (asker, ours)) =
        (attach(&socket, "source").await, attach(&socket, "asker").await);
    let numbered: Vec<u8> = (1..=16).flat_map(|number| [number; BLOCK_BYTES]).collect();
    theirs.write(0, &numbered).unwrap();
    let prompt = Some(client::prompt(0..TOKENS.into(), b""));
    let sources = vec![client::new_source("source", &[source.address()]).into()];
    let blocks = lists(&[0, 1, 2, 3], &[4, 5]);
    source.share(pb::SharePrefix { prompt: prompt.clone(), blocks, ..Default::default() }).await;
    let lookup =
        pb::Lookup { prompt: prompt.clone(), sources: sources.clone(), ..Default::default() };
    // A rank's messages are handled in order, and this one is answered.
    source.lookup(lookup.clone()).await;

    // Each group has the other's ids too, for blocks that are no part of the prefix.
    source.evict_in(0, [4, 5]);
    source.evict_in(1, [0, 1, 2, 3]);
    let fetch = pb::FetchPrefix {
        request_id: "request".into(),
        prompt,
        blocks: lists(&[7, 6, 5, 4], &[0, 0, 1, 2]),
        sources,
        exact: true,
        ..Default::default()
    };
    assert_eq!(asker.fetch(fetch).await.unwrap().await.valid_tokens, TOKENS);
    let mut fetched = vec![0; numbered.len()];
    ours.read(0, &mut fetched).unwrap();
    let numbers = [0, 0, 0, 0, 4, 3, 2, 1, 0, 13, 14, 0, 0, 0, 0, 0];
    assert_eq!(fetched, numbers.map(|number| [number; BLOCK_BYTES]).concat());

    source.evict([5]);
    assert_eq!(asker.lookup(lookup).await.tokens, 0);
}
