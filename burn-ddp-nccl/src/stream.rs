//! Streams and events. They order work on the device, with no wait on the host.

use cudarc::driver::result::{self as driver, DriverError};
use cudarc::driver::sys::{self, CUevent, CUresult, CUstream};

use crate::gpu::ContextGuard;

/// A stream that somebody keeps alive while this is used. Its context must be current.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RawStream(pub CUstream);

// SAFETY: the driver lets any number of threads use one stream.
unsafe impl Send for RawStream {}
// SAFETY: as above.
unsafe impl Sync for RawStream {}

impl RawStream {
    /// An event that is reached when all work now on the stream has run.
    pub fn mark(self) -> Result<Event, DriverError> {
        let event = Event(driver::event::create(
            sys::CUevent_flags::CU_EVENT_DISABLE_TIMING,
        )?);
        // SAFETY: both are alive and of the current context.
        unsafe { driver::event::record(event.0, self.0) }?;
        Ok(event)
    }

    /// Holds later work on the stream back until `event` is reached.
    pub fn run_after(self, event: &Event) -> Result<(), DriverError> {
        let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
        // SAFETY: both are alive. The driver keeps what it needs of the event.
        unsafe { driver::stream::wait_event(self.0, event.0, flags) }
    }
}

/// A stream of our own, which neither waits for compute nor holds it up.
#[derive(Debug)]
pub(crate) struct Stream(pub RawStream);

impl Stream {
    pub fn new(_current: &ContextGuard) -> Result<Self, DriverError> {
        // At high priority a kernel starts without waiting for backward's queued blocks.
        let (_, highest) = driver::stream::get_priority_range()?;
        driver::stream::create_with_priority(driver::stream::StreamKind::NonBlocking, highest)
            .map(|raw| Self(RawStream(raw)))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: we made it. The driver keeps it until its work has run.
        let _ = unsafe { driver::stream::destroy(self.0.0) };
    }
}

#[derive(Debug)]
pub(crate) struct Event(CUevent);

// SAFETY: the driver lets any number of threads use one event.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub fn is_reached(&self) -> Result<bool, DriverError> {
        // SAFETY: the event is alive.
        match unsafe { driver::event::query(self.0) } {
            Err(DriverError(CUresult::CUDA_ERROR_NOT_READY)) => Ok(false),
            other => other.map(|()| true),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: we made it. The driver keeps it until it is reached.
        let _ = unsafe { driver::event::destroy(self.0) };
    }
}
