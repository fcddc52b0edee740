//! The description of an engine's ranks, in a session's acceptance and in a greeting.

use std::sync::Arc;

use bytes::Bytes;
use prost::Message;

use super::{fields::identity_id, layout::layout, pb};
use crate::session::{Roster, Source, Support};

impl From<&Roster> for pb::Opened {
    fn from(roster: &Roster) -> Self {
        let source = |source: &Arc<Source>| pb::opened::Source {
            rank: source.rank,
            attachment: source.attachment,
            identity: Bytes::copy_from_slice(&source.identity.0),
            layout: source.encoded_layout.clone(),
            device: source.device.to_string(),
            made_with: source.layout.made_with().clone(),
        };
        let Support { tcp, nixl, libfabric, rdma_only, cuda_ipc } = roster.support();
        Self {
            sources: roster.0.iter().map(source).collect(),
            tcp,
            nixl,
            libfabric,
            rdma_only,
            cuda_ipc,
            ..Self::default()
        }
    }
}

pub(super) fn roster(opened: pb::Opened) -> Result<Roster, Box<dyn std::error::Error>> {
    let pb::Opened { tcp, nixl, libfabric, rdma_only, cuda_ipc, .. } = opened;
    let support = Support { tcp, nixl, libfabric, rdma_only, cuda_ipc };
    let mut sources = Vec::new();
    for source in opened.sources {
        let layout = layout(pb::Layout::decode(&source.layout[..])?)?;
        sources.push(Arc::new(Source {
            rank: source.rank,
            attachment: source.attachment,
            identity: identity_id(&source.identity)?,
            whole_identity: None,
            layout: Arc::new(layout.and_made_with(source.made_with)?),
            encoded_layout: source.layout,
            device: source.device.parse()?,
            support,
        }));
    }
    Ok(Roster(sources))
}
