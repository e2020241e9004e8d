//! Keeps the job reachable for joiners after its original rank 0 has gone.
//!
//! Every member binds the master port on its own host as soon as that is free. The coordinator also
//! announces the job at the master address, so that a restarted rank 0 joins it instead of forming
//! a second group.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError, Sender, TryRecvError},
    },
    thread::JoinHandle,
    time::{Duration, Instant},
};

use super::master_addresses;
use crate::{
    Result,
    control::{Command, ControlHandle},
    net::{Endpoint, Purpose, address::Master},
    system::spawn,
};

const INTERVAL: Duration = Duration::from_millis(200);
const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(1);

/// Owns the thread that does both.
pub(crate) struct MasterTakeover {
    /// Dropping the sender stops the thread.
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

impl MasterTakeover {
    pub fn start(control: Arc<ControlHandle>, master: Master) -> Result<Self> {
        let (sender, stop) = mpsc::channel();
        let thread = spawn("ddp-door", move || take_over(&control, &master, &stop))?;
        let running = Some((sender, thread));
        Ok(Self { running })
    }
}

impl Drop for MasterTakeover {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.running.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn take_over(control: &ControlHandle, master: &Master, stop: &Receiver<()>) {
    let book = control.config.address_book.as_ref();
    let mut has_port = false;
    while stop.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
        let state = control.state();
        let (is_coordinator, own) = (state.is_coordinator, state.view.members[state.rank].address);
        // A job that is over must not take the port from the next one.
        let is_ending = state.failure.is_none() && !state.gone.is_empty();
        if state.halted.is_some() {
            return;
        }
        drop(state);
        if is_ending {
            continue;
        }
        if book.is_none()
            && !has_port
            && let Ok(listeners) = master.bind()
        {
            has_port = true;
            control.command(Command::Listen(listeners));
        }
        if !is_coordinator || (has_port && !master.is_public) {
            continue;
        }
        let addresses = master_addresses(&control.config, master).unwrap_or_default();
        if addresses.contains(&own) {
            continue;
        }
        for address in addresses {
            announce(control, address, own, stop);
        }
        if let Some(Err(error)) = book.map(|book| book.publish(own)) {
            tracing::debug!("could not publish the coordinator's address: {error}");
        }
    }
}

fn announce(control: &ControlHandle, address: SocketAddr, own: SocketAddr, stop: &Receiver<()>) {
    let Ok(mut endpoint) = Endpoint::new(control.credentials) else {
        return;
    };
    endpoint.dial(address, None, Purpose::Announce(own));
    let started = Instant::now();
    // The handshake carries the whole message, so any event is the end of it.
    while endpoint.wait(INTERVAL / 4).is_empty()
        && started.elapsed() < ANNOUNCE_TIMEOUT
        && stop.try_recv() == Err(TryRecvError::Empty)
    {}
}
