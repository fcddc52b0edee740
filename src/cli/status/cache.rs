//! The node's cache and the sidecars of `--reuse-from`, for people.

use std::time::Duration;

use super::page::Page;
use crate::{
    tools::rig::show_size,
    wire::pb::sidecar_status::{Cache, Member},
};

pub fn cache(page: &mut Page, cache: Option<&Cache>) {
    let Some(cache) = cache.filter(|cache| cache.limit > 0) else {
        return page.row(0, "cache: off; --cache-size turns it on");
    };
    let (bytes, limit) = (show_size(cache.bytes), show_size(cache.limit));
    let oldest = humantime::format_duration(Duration::from_secs(cache.oldest_ms / 1000));
    page.row(0, format!("cache: {} blocks, {bytes} of {limit}", cache.blocks));
    page.row(
        2,
        format!("the oldest was used {oldest} ago; {} wait to be kept", cache.waiting_blocks),
    );
    let Cache { kept_blocks, received_blocks, hit_blocks, handed_on_blocks, .. } = cache;
    page.row(2, format!("in: {kept_blocks} kept, {received_blocks} from peers"));
    page.row(
        2,
        format!(
            "out: {hit_blocks} hit, {handed_on_blocks} handed on, {} let go",
            cache.let_go_blocks
        ),
    );
    let Cache { evicted_blocks, missed_blocks, cleared_blocks, .. } = cache;
    page.row(
        2,
        format!("lost: {evicted_blocks} evicted, {missed_blocks} missed, {cleared_blocks} cleared"),
    );
}

pub fn fleet(page: &mut Page, members: &[Member]) {
    if !members.is_empty() {
        let answering = members.iter().filter(|member| member.answers).count();
        page.row(0, format!("reuses from: {answering} of {} sidecars", members.len()));
    }
    for Member { address, failure, .. } in members.iter().filter(|member| !member.answers) {
        let why = if failure.is_empty() { "it has yet to answer" } else { failure };
        page.row(2, format!("not {address}: {}", why.escape_debug()));
    }
}
