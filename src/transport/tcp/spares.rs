//! A socket that is dialled while a new peer is being greeted, which saves the first fetch a round trip.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    net::TcpStream,
    sync::oneshot,
    time::{Instant, sleep_until, timeout_at},
};

use crate::{
    handoff::Address,
    transport::{dial::Dialler, timing},
};

const MAX_SPARES: usize = 256;

/// They belong to no runtime, since the fetch that takes one decides where it is served.
#[derive(Default)]
pub(super) struct Spares(Mutex<HashMap<Address, oneshot::Receiver<std::net::TcpStream>>>);

impl Spares {
    /// The peer closes a connection that says nothing, so one that is not taken soon is dropped.
    pub fn dial(self: &Arc<Self>, dialler: &Dialler, address: &Address) {
        let mut spares = self.0.lock();
        if spares.len() >= MAX_SPARES || spares.contains_key(address) {
            return;
        }
        let (dialled, spare) = oneshot::channel();
        spares.insert(address.clone(), spare);
        let (spares, dialler, address) = (self.clone(), dialler.clone(), address.clone());
        tokio::spawn(async move {
            let until = Instant::now() + timing::spare_socket(dialler.stall);
            let socket = timeout_at(until, dialler.dial(&address)).await.ok().and_then(Result::ok);
            match socket.and_then(|socket| socket.into_std().ok()) {
                Some(socket) => drop(dialled.send(socket)),
                None => drop(dialled),
            }
            sleep_until(until).await;
            spares.0.lock().remove(&address);
        });
    }

    pub async fn take(&self, address: &Address) -> Option<TcpStream> {
        let spare = self.0.lock().remove(address)?;
        TcpStream::from_std(spare.await.ok()?).ok()
    }
}
