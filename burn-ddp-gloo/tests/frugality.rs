//! What a call must not spend: allocations while it moves data, and a core while it waits.

mod common;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use burn_ddp_gloo::ReduceOp;
use common::{LINKS, ranks};

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call is passed on unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn an_all_reduce_allocates_nothing() {
    for &link in LINKS {
        for size in [2, 3] {
            ranks(size, link, |group| {
                let at_start = ALLOCATIONS.get();
                let mut data = std::hint::black_box(vec![1f32; 1 << 20]);
                assert!(ALLOCATIONS.get() > at_start, "nothing is counted");
                let mut count_for = |length| {
                    let before = ALLOCATIONS.get();
                    group
                        .all_reduce(&mut data[..length], ReduceOp::Mean)
                        .unwrap();
                    ALLOCATIONS.get() - before
                };
                // The first call makes each link's buffer, and a very slow one looks into the delay.
                for length in [1 << 20, 100] {
                    assert_eq!((0..4).map(|_| count_for(length)).min(), Some(0));
                }
            });
        }
    }
}

#[cfg(unix)]
#[test]
fn a_rank_that_waits_sleeps() {
    use std::time::Duration;

    fn time_on_a_core() -> Duration {
        let (tv_sec, tv_nsec) = (0, 0);
        let mut time = libc::timespec { tv_sec, tv_nsec };
        // SAFETY: `time` is writable.
        let status = unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
        assert_eq!(status, 0);
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    const DELAY: Duration = Duration::from_secs(2);
    for &link in LINKS {
        ranks(2, link, |group| {
            // More than a link holds, so that the rank waits for space as well as for data.
            let mut data = vec![1u64; 1 << 19];
            if group.rank() == 0 {
                std::thread::sleep(DELAY);
            }
            let before = time_on_a_core();
            group.all_reduce(&mut data, ReduceOp::Max).unwrap();
            assert!(time_on_a_core() - before < DELAY / 4);
        });
    }
}
