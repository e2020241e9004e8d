use std::time::Duration;

use super::*;
use crate::LinkKind;

#[test]
fn spaces_quotes_and_line_ends_are_dropped() {
    for form in [
        " _ ",
        "_\r",
        "_\r\n",
        "\"_\"",
        "'_'\r",
        "\" _\"",
        "\u{feff}_",
        "“_”",
        "\t_\u{a0}",
    ] {
        let typed: Vec<_> = pairs(BY_HAND)
            .chain([("BURN_DDP_SECRET", "s3 cret")])
            .map(|(name, value)| (name, form.replace('_', value)))
            .collect();
        let config = crate::environment::read(&typed.into_iter().collect(), &Vec::new).unwrap();
        assert_eq!(config.secret.as_ref().unwrap().0, "s3 cret");
        assert_eq!(
            summary(Ok(config)),
            "1/4 local ? at box port 1234",
            "{form:?}"
        );
    }
}

#[test]
fn addresses() {
    for (value, port, expected) in [
        ("localhost", "7", "localhost port 7"),
        ("box:7", "", "box port 7"),
        ("box.lab.:7", "7", "box.lab. port 7"),
        ("tcp://10.0.0.1:7", "", "10.0.0.1 port 7"),
        ("::1", "7", "::1 port 7"),
        ("[::1]", "7", "::1 port 7"),
        ("[fd00::1]:7", "", "fd00::1 port 7"),
        ("fe80::1%eth0", "7", "fe80::1%eth0 port 7"),
    ] {
        let config = read_with(&[("MASTER_ADDR", value), ("MASTER_PORT", port)]);
        assert_eq!(summary(config), format!("1/4 local ? at {expected}"));
    }
}

#[test]
fn a_bad_value_is_named_and_shown() {
    let cases: [(&str, &[&str]); 9] = [
        ("RANK", &["-1", "1.0", "one", "1 2", "$SLURM_PROCID", "\"1"]),
        ("WORLD_SIZE", &["4,", "99999999999999999999"]),
        (
            "MASTER_PORT",
            &["0", "65536", "29,500", "tcp://10.0.0.1:29500"],
        ),
        (
            "MASTER_ADDR",
            &[
                "box:99",
                "box:",
                "::1:29500",
                "[::1",
                "a,b",
                "a b",
                "n[1-2]",
                "10.1.2",
                "010.0.0.1",
                "http://box",
            ],
        ),
        (
            "BURN_DDP_TIMEOUT",
            &["0", "-1", "1,5", "nan", "inf", "1e30", "3 weeks"],
        ),
        ("BURN_DDP_MIN_RANKS", &["0", "5"]),
        ("BURN_DDP_LINK", &["rdma"]),
        ("BURN_DDP_ADDRESS", &["box", "10.0.0.1:7", "0.0.0.0"]),
        ("BURN_DDP_TRUSTED_NETWORK", &["maybe"]),
    ];
    for (name, values) in cases {
        for value in values {
            let message = read_with(&[(name, value)]).expect_err(value).to_string();
            assert!(
                message.starts_with(&format!("{name} is {value:?}: ")),
                "{message}"
            );
        }
    }
}

#[test]
fn our_own_variables() {
    let config = read_with(&[
        ("BURN_DDP_SECRET", "hunter2"),
        ("BURN_DDP_JOB_ID", "sweep 3"),
        ("BURN_DDP_TRUSTED_NETWORK", "True"),
        ("BURN_DDP_MIN_RANKS", "2"),
        ("BURN_DDP_LINK", "TCP"),
        ("BURN_DDP_ADDRESS", "[fd00::2]"),
        ("BURN_DDP_TIMEOUT", "2h"),
        ("BURN_DDP_RENDEZVOUS_TIMEOUT", "90"),
        ("BURN_DDP_HEARTBEAT_TIMEOUT", "0.5 s"),
    ])
    .unwrap();
    assert!(!format!("{config:?}").contains("hunter2"));
    assert_eq!(config.job_id, "sweep 3");
    assert!(config.trusted_network);
    assert_eq!(
        (config.min_ranks, config.link),
        (Some(2), Some(LinkKind::Tcp))
    );
    assert_eq!(config.advertised_address, "fd00::2".parse().ok());
    assert_eq!(config.collective_timeout, Duration::from_secs(7200));
    assert_eq!(config.rendezvous_timeout, Duration::from_secs(90));
    assert_eq!(config.heartbeat_timeout, Duration::from_millis(500));
}
