//! Streams and events.

use std::sync::MutexGuard;
use std::thread;
use std::time::Duration;

use super::{NOT_READY, SUCCESS, give, in_context, on_gpu};
use crate::machine::{Event, Machine, Stream, machine};
use crate::schedule::Task;
use crate::{Fault, OrderingEvent};

const STREAM_NON_BLOCKING: u32 = 1;

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetStreamPriorityRange(lowest: &mut i32, highest: &mut i32) -> u32 {
    (*lowest, *highest) = (0, -5);
    in_context(|_, _| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: &mut usize, flags: u32) -> u32 {
    cuStreamCreateWithPriority(stream, flags, 0)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: &mut usize, flags: u32, priority: i32) -> u32 {
    in_context(|machine, gpu| {
        let is_free = flags == STREAM_NON_BLOCKING;
        machine.require(gpu, is_free, "a stream waits for the default one");
        let handle = machine.new_handle(gpu);
        let new = Stream {
            gpu,
            is_for_nccl: priority != 0,
            ..Stream::default()
        };
        machine.streams.insert(handle, new);
        give(stream, handle)
    })
}

/// Only the default stream is ever waited for in this way, and its copies are done at once.
#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: usize) -> u32 {
    in_context(|machine, gpu| {
        machine.require(gpu, stream == 0, "a stream was waited for with no deadline");
        machine.gpu(gpu).report.host_waits += 1;
        SUCCESS
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: usize) -> u32 {
    let mut machine = machine();
    let gpu = machine.stream(stream).gpu;
    machine.gpu(gpu).report.handles -= 1;
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, _flags: u32) -> u32 {
    in_context(|machine, gpu| {
        let Event { place, clock, .. } = &machine.events[&event];
        let (Some(place), clock) = (*place, clock.clone()) else {
            return SUCCESS;
        };
        let role = match [place.0, stream].map(|it| machine.streams[&it].is_for_nccl) {
            [false, true] => Some(OrderingEvent::BeforeNccl),
            [true, false] => Some(OrderingEvent::AfterNccl),
            _ => None,
        };
        if role.is_none() || role != machine.gpu(gpu).ignored {
            machine.stream(stream).clock.join(&clock);
            machine.enqueue(stream, Task::Wait(place), &[]);
        }
        SUCCESS
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: &mut usize, _flags: u32) -> u32 {
    in_context(|machine, gpu| {
        let handle = machine.new_handle(gpu);
        let new = Event {
            gpu,
            ..Event::default()
        };
        machine.events.insert(handle, new);
        give(event, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: usize, handle: usize) -> u32 {
    in_context(|machine, gpu| {
        let stream = &machine.streams[&handle];
        let event = machine.events.get_mut(&event).unwrap();
        event.place = Some((handle, stream.done + stream.tasks.len() as u64));
        event.clock = stream.clock.clone();
        let is_local = [event.gpu, stream.gpu] == [gpu; 2];
        machine.require(gpu, is_local, "an event was recorded in another context");
        SUCCESS
    })
}

fn poll(machine: &mut Machine, event: usize) -> u32 {
    let gpu = machine.events[&event].gpu;
    machine.advance(gpu);
    on_gpu(machine, gpu, |machine, gpu| {
        let Event { place, clock, .. } = &machine.events[&event];
        if place.is_some_and(|place| !machine.has_reached(place)) {
            return NOT_READY;
        }
        let clock = clock.clone();
        machine.gpu(gpu).seen.join(&clock);
        SUCCESS
    })
}

/// A communicator's own thread polls as a watchdog. Any other thread that does is waiting.
#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(handle: usize) -> u32 {
    let gpu = machine().events[&handle].gpu;
    let is_blocked =
        |mut it: MutexGuard<Machine>| it.gpu(gpu).fault == Fault::DriverBlocks && it.is_stuck(gpu);
    while is_blocked(machine()) {
        thread::sleep(Duration::from_millis(1));
    }
    let machine = &mut *machine();
    let mut owners = machine.communicators.values().map(|it| it.thread);
    let event = machine.events.get_mut(&handle).unwrap();
    if !owners.any(|owner| owner == thread::current().id())
        && !std::mem::replace(&mut event.was_polled_by_a_caller, true)
    {
        machine.gpu(gpu).report.host_waits += 1;
    }
    poll(machine, handle)
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: usize) -> u32 {
    let gpu = machine().events[&event].gpu;
    machine().gpu(gpu).report.host_waits += 1;
    loop {
        let status = poll(&mut machine(), event);
        if status != NOT_READY {
            return status;
        }
        thread::sleep(Duration::from_micros(100));
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: usize) -> u32 {
    let mut machine = machine();
    let gpu = machine.events.remove(&event).unwrap().gpu;
    machine.gpu(gpu).report.handles -= 1;
    SUCCESS
}
