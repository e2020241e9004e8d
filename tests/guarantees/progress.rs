//! The progress lines of a custom loop.

use std::time::Duration;

use burn_ddp::{Batch, ProcessGroup, ProgressLog};

use crate::common::Job;
use crate::layers::{straight, wrapped};

/// Each rank's lines. In step `s` from 1, rank `r` has the value `s + r` at the weight `1 + 2r`.
fn lines(job: &Job, ranks: usize, total: u64) -> Vec<Vec<String>> {
    let train = |group: ProcessGroup| {
        let ((mut ddp, mut model), rank) = (wrapped(&group, 1), group.rank() as f64);
        let mut log = ProgressLog::new(&group, total);
        for step in [1.0, 2.0, 3.0] {
            let batch = [Batch::new(step + rank, 1.0 + 2.0 * rank)];
            let step = ddp.step_with(&mut model, batch, |it, value| (straight(it, &[0]), value));
            log.add("loss", step.unwrap().1);
            if rank == 1.0 {
                log.add("rare", [(7.0, 1.0)]);
            }
            log.step(&ddp).unwrap();
        }
    };
    let endings = job.try_run(ranks, train).into_iter();
    Vec::from_iter(endings.map(|ending| {
        assert!(ending.result.is_some(), "{}", ending.output);
        let starts = ending
            .output
            .lines()
            .filter_map(|it| Some(&it[it.find("step ")?..]));
        starts.map(String::from).collect()
    }))
}

#[test]
fn the_first_rank_prints_the_mean_over_all_when_a_line_is_due() {
    let job = Job::new().with_env("BURN_DDP_LOG_INTERVAL", "0.000001");
    let (two, one) = (lines(&job, 2, 3), lines(&job, 1, 0));
    assert_eq!([two[0].len(), two[1].len(), one[0].len()], [3, 0, 3]);
    for (step, (two, one)) in (1..).zip(two[0].iter().zip(&one[0])) {
        let start = format!("step {step}/3: loss {step}.7500, rare 7.0000, ");
        assert!(two.starts_with(&start), "{two}");
        assert!(
            [" items/s, ", "% exposed, ", " s left"]
                .iter()
                .all(|it| two.contains(it))
        );
        assert!(
            one.starts_with(&format!("step {step}: loss {step}.0000, ")),
            "{one}"
        );
        assert!(one.ends_with("% exposed"), "{one}");
    }
}

#[test]
fn the_last_line_covers_all_steps_since_the_one_before() {
    let job = Job::new().with_env("BURN_DDP_LOG_INTERVAL", "1h");
    let lines = lines(&job, 2, 3).concat();
    let starts = Vec::from_iter(lines.iter().filter_map(|it| it.split(',').next()));
    assert_eq!(starts, ["step 1/3: loss 1.7500", "step 3/3: loss 3.2500"]);
}

#[test]
fn two_models_have_their_own_lines_and_a_straggler_is_named() {
    let job = Job::new().with_env("BURN_DDP_LOG_INTERVAL", "0.000001");
    let endings = job.try_run(2, |group| {
        let [(mut first, mut a), (mut second, mut b)] = [1, 2].map(|it| wrapped(&group, it));
        let mut logs = [9, 7].map(|total| ProgressLog::new(&group, total));
        first.step(&mut a, |it| straight(it, &[0])).unwrap();
        if group.rank() == 1 {
            let slowly = |it: &_, ()| {
                std::thread::sleep(Duration::from_secs(3));
                straight(it, &[1])
            };
            second
                .accumulate(&mut b, Batch::new((), 1.0), slowly)
                .unwrap();
        }
        logs[0].step(&first).unwrap();
        second.step(&mut b, |it| straight(it, &[0])).unwrap();
        logs[1].step(&second).unwrap();
        group.host().hosts().remove(1)
    });
    let (output, host) = (&endings[0].output, endings[0].result.as_ref());
    let blame = format!("rank 1 ({}) takes ", host.expect(output));
    assert!(output.contains("step 1/9: "), "{output}");
    assert!(
        output
            .lines()
            .any(|it| it.starts_with("step 1/7: ") && it.contains(&blame)),
        "{output}"
    );
}
