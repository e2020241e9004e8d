//! What every rank must see from a working communicator, on real GPUs and on the test double.

use std::ops::Range;
use std::sync::mpsc;
use std::time::Duration;

use burn_ddp_gloo::{Group, ReduceOp};
use burn_ddp_nccl::{Communicator, Element, Error, Gpu, Result, Work};
use half::{bf16, f16};

const OPS: [ReduceOp; 5] = [
    ReduceOp::Sum,
    ReduceOp::Mean,
    ReduceOp::Min,
    ReduceOp::Max,
    ReduceOp::Product,
];

/// Runs every check, and panics on a wrong value.
pub fn run(group: &Group, gpu: &Gpu) -> Result<()> {
    let communicator = Communicator::with_trial(group, gpu)?;
    let suite = Suite {
        communicator,
        gpu,
        rank: group.rank(),
        world_size: group.world_size(),
    };
    suite.collectives(f16::from_f64, f16::EPSILON.into())?;
    suite.collectives(bf16::from_f64, bf16::EPSILON.into())?;
    suite.collectives(|value| value as f32, f32::EPSILON.into())?;
    suite.collectives(|value| value, f64::EPSILON)?;
    suite.mean_does_not_overflow()?;
    suite.queued_calls_keep_their_payloads()?;
    suite.a_call_waits_for_its_data()?;
    suite.bad_arguments_leave_it_usable()?;

    // A faster rank's abort may already cut this short.
    let _ = group.barrier();
    group.abort("a drill");
    assert!(
        suite.sum(1.0, 1).is_err(),
        "a call succeeded in an aborted group"
    );
    drop(suite);
    group.regroup()?;
    let suite = Suite {
        communicator: Communicator::with_trial(group, gpu)?,
        gpu,
        rank: group.rank(),
        world_size: group.world_size(),
    };
    assert_eq!(
        suite.sum(1.0, 3)?,
        [suite.world_size as f32; 3],
        "after regrouping"
    );
    Ok(())
}

struct Suite<'a> {
    communicator: Communicator,
    gpu: &'a Gpu,
    rank: usize,
    world_size: usize,
}

/// Small powers of two, whose sums and products are exact in every type.
fn value(rank: usize, at: usize) -> f64 {
    [1.0, -2.0, 0.5, -1.0, 2.0, 1.0, -0.5][(3 * rank + at + at / 7) % 7]
}

impl Suite<'_> {
    fn reduced(&self, op: ReduceOp, at: usize) -> f64 {
        let values = (0..self.world_size).map(|rank| value(rank, at));
        match op {
            ReduceOp::Sum => values.sum(),
            ReduceOp::Mean => values.sum::<f64>() / self.world_size as f64,
            ReduceOp::Min => values.fold(f64::INFINITY, f64::min),
            ReduceOp::Max => values.fold(f64::NEG_INFINITY, f64::max),
            _ => values.product(),
        }
    }

    fn collectives<T: Element + Into<f64>>(
        &self,
        convert: fn(f64) -> T,
        epsilon: f64,
    ) -> Result<()> {
        let Self {
            communicator,
            rank,
            world_size,
            ..
        } = self;
        for share in [0, 1, 1031] {
            let len = share * world_size;
            let own: Vec<T> = (0..len).map(|at| convert(value(*rank, at))).collect();
            let input = || self.gpu.upload(&own);
            let expect = |what: &str,
                          work: Work,
                          places: Range<usize>,
                          slack,
                          right: &dyn Fn(usize) -> f64| {
                let values = self.gpu.download::<T>(&work.wait()?)?;
                for at in places {
                    let (found, right): (f64, f64) = (values[at].into(), right(at));
                    assert!(
                        (found - right).abs() <= slack,
                        "{what} of {len} {:?}: element {at} is {found} on rank {rank}, not {right}",
                        T::ON_DEVICE
                    );
                }
                Ok::<(), Error>(())
            };
            for op in OPS {
                let slack = if op == ReduceOp::Mean {
                    epsilon * *world_size as f64
                } else {
                    0.0
                };
                let reduced = |at| self.reduced(op, at);
                let work = communicator.all_reduce("conformance", input()?, op);
                expect(
                    &format!("all_reduce({op:?})"),
                    work,
                    0..len,
                    slack,
                    &reduced,
                )?;
                let work = communicator.reduce_scatter("conformance", input()?, op);
                let own_share = rank * share..(rank + 1) * share;
                expect(
                    &format!("reduce_scatter({op:?})"),
                    work,
                    own_share,
                    slack,
                    &reduced,
                )?;
            }
            for root in 0..*world_size {
                let work = communicator.broadcast("conformance", input()?, root);
                expect("broadcast", work, 0..len, 0.0, &|at| value(root, at))?;
                let (op, checked) = (ReduceOp::Sum, if *rank == root { len } else { 0 });
                let call = burn_ddp_nccl::Collective::Reduce { op, root };
                let work = communicator.start("conformance", call, input()?);
                expect("reduce", work, 0..checked, 0.0, &|at| self.reduced(op, at))?;
            }
            let work = communicator.all_gather("conformance", input()?);
            expect("all_gather", work, 0..len, 0.0, &|at| value(at / share, at))?;
        }
        Ok(())
    }

    fn sum(&self, value: f32, len: usize) -> Result<Vec<f32>> {
        let buffer = self.gpu.upload(&vec![value; len])?;
        self.gpu.download(
            &self
                .communicator
                .all_reduce("sum", buffer, ReduceOp::Sum)
                .wait()?,
        )
    }

    fn mean_does_not_overflow(&self) -> Result<()> {
        let buffer = self.gpu.upload(&[f16::from_f32(40_000.0)])?;
        let buffer = self
            .communicator
            .all_reduce("large mean", buffer, ReduceOp::Mean)
            .wait()?;
        let mean = self.gpu.download::<f16>(&buffer)?[0].to_f32();
        assert!(
            (mean - 40_000.0).abs() <= 32.0 * self.world_size as f32,
            "the mean is {mean}"
        );
        Ok(())
    }

    fn queued_calls_keep_their_payloads(&self) -> Result<()> {
        let len = |call: usize| 1 + call * call % 997;
        // Allocating may wait for the whole GPU, so it is done before any collective runs.
        let buffers = (0..100).map(|call| self.gpu.upload(&vec![call as f32; len(call)]));
        let works: Vec<Work> = (buffers.collect::<Result<Vec<_>>>()?.into_iter())
            .map(|buffer| {
                self.communicator
                    .all_reduce("queued", buffer, ReduceOp::Sum)
            })
            .collect();
        let results = works
            .into_iter()
            .rev()
            .map(Work::wait)
            .collect::<Result<Vec<_>>>()?;
        for (call, buffer) in results.iter().rev().enumerate() {
            let right = vec![(call * self.world_size) as f32; len(call)];
            assert_eq!(self.gpu.download::<f32>(buffer)?, right, "call {call}");
        }
        Ok(())
    }

    fn a_call_waits_for_its_data(&self) -> Result<()> {
        let (written, wait) = mpsc::channel();
        let buffer = self.gpu.upload(&[1.0f32])?.after(move || {
            wait.recv_timeout(Duration::from_secs(60))
                .map_err(|error| error.to_string())
        });
        let work = self.communicator.all_reduce("held", buffer, ReduceOp::Sum);
        std::thread::sleep(Duration::from_millis(50));
        assert!(
            !work.is_done(),
            "a collective ran before its data was written"
        );
        written.send(()).expect("the collective still waits");
        assert_eq!(
            self.gpu.download::<f32>(&work.wait()?)?,
            [self.world_size as f32]
        );
        Ok(())
    }

    fn bad_arguments_leave_it_usable(&self) -> Result<()> {
        let buffer = || self.gpu.upload(&vec![0f32; self.world_size + 1]);
        let mut works = vec![
            self.communicator
                .broadcast("bad", buffer()?, self.world_size),
        ];
        if self.world_size > 1 {
            works.push(self.communicator.all_gather("bad", buffer()?));
            works.push(
                self.communicator
                    .reduce_scatter("bad", buffer()?, ReduceOp::Sum),
            );
        }
        for outcome in works.into_iter().map(Work::wait) {
            assert!(
                matches!(outcome, Err(Error::InvalidArgument(_))),
                "{outcome:?}"
            );
        }
        assert_eq!(self.sum(1.0, 1)?, [self.world_size as f32]);
        Ok(())
    }
}
