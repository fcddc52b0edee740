//! Finds out whether a NIC really reaches a GPU's slots, by having it read one into another.
//!
//! A registration that succeeds proves nothing: UCX passes over a NIC without an error if the dma-buf
//! cannot be exported, and behind a wrongly set IOMMU a read can end well with the wrong bytes.

use std::{
    error::Error,
    thread,
    time::{Duration, Instant},
};

use nixl_sys::{MemType, NotificationMap, XferDescList, XferOp, XferStatus};

use super::{backend::Backend, environment};
use crate::{
    layout::Run,
    memory::Staging,
    transport::{
        timing::{BUSY_POLL, GPUDIRECT_READ, UNAIDED_READ},
        unavailable::Unavailable,
    },
};

/// The smallest slot, and more than UCX would copy through a buffer of its own.
const BYTES: u64 = 64 << 10;

/// No slot is in use yet. After a failure the read may be in flight, so drop both agents.
pub(super) fn try_read(
    server: &Backend,
    client: &Backend,
    staging: &Staging,
    gpu: u32,
) -> Result<(), Unavailable> {
    let memory = staging.memory();
    let [from, to] =
        [&staging.send, &staging.receive].map(|half| Run::contiguous(0, half.bytes().start, BYTES));
    let list = |run: &Run| -> Result<_, Box<dyn Error>> {
        let mut list = XferDescList::new(MemType::Vram)?;
        list.add_desc(memory.locate(run)?, BYTES as usize, gpu.into());
        Ok(list)
    };
    let read =
        |name: &str, aid: Option<&Backend>, patience: Duration| -> Result<(), Box<dyn Error>> {
            let sent: Vec<u8> = rand::random_iter().take(BYTES as usize).collect();
            memory.upload(from.offset, &sent)?;
            let agent = &client.agent;
            let request =
                agent.create_xfer_req(XferOp::Read, &list(&to)?, &list(&from)?, name, None)?;
            let (began, mut notices) = (Instant::now(), NotificationMap::new()?);
            let mut is_running = agent.post_xfer_req(&request, None)?;
            while is_running {
                if began.elapsed() > patience {
                    return Err(format!("it had not ended after {patience:?}").into());
                }
                if let Some(server) = aid {
                    server.agent.get_notifications(&mut notices, None)?;
                }
                thread::sleep(BUSY_POLL);
                is_running = matches!(agent.get_xfer_status(&request)?, XferStatus::InProgress);
            }
            let mut received = vec![0; sent.len()];
            memory.download(to.offset, &mut received)?;
            if received == sent { Ok(()) } else { Err("it brought the wrong bytes".into()) }
        };
    let tried = || -> Result<(), Box<dyn Error>> {
        let name = client.agent.load_remote_md(&server.metadata()?)?;
        read(&name, Some(server), GPUDIRECT_READ)?;
        // An emulated read needs the server's thread, and a NIC's does not.
        if environment::can_aid_reads() {
            read(&name, None, UNAIDED_READ)?;
        }
        Ok(client.agent.invalidate_remote_md(&name)?)
    };
    tried().map_err(|why| Unavailable::GpuMemory(format!("a trial read by the NIC failed: {why}")))
}
