//! The control thread's time, which also runs while the host is suspended.

use std::time::{Duration, Instant, SystemTime};

/// `Instant` stands still in a suspended host, which would wake unaware that others had moved on.
pub(super) struct Clock {
    last: (Instant, SystemTime),
    now: Duration,
}

impl Clock {
    pub fn start() -> Self {
        Self {
            last: (Instant::now(), SystemTime::now()),
            now: Duration::ZERO,
        }
    }

    pub fn now(&mut self) -> Duration {
        self.advance_to(Instant::now(), SystemTime::now())
    }

    /// A wall clock that is set forward looks like a short freeze, which evicts nobody.
    fn advance_to(&mut self, steady: Instant, calendar: SystemTime) -> Duration {
        let by_calendar = calendar.duration_since(self.last.1).unwrap_or_default();
        let passed = steady - self.last.0;
        let was_suspended = by_calendar > passed + Duration::from_millis(100);
        self.now += if was_suspended { by_calendar } else { passed };
        self.last = (steady, calendar);
        self.now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspension_counts_and_a_calendar_set_back_does_not() {
        let (mut clock, second) = (Clock::start(), Duration::from_secs(1));
        let (steady, calendar) = clock.last;
        let woken = clock.advance_to(steady + second, calendar + 60 * second);
        assert_eq!(woken, 60 * second);
        assert_eq!(clock.advance_to(steady + 2 * second, calendar), 61 * second);
    }
}
