//! The processes above this one. Only they can tell which of two launchers is the inner one.

use super::variables::Variables;

#[derive(Clone)]
pub(super) struct Ancestor {
    /// Differs between any two processes of one host, also after an id is used again.
    pub identity: String,
    /// As it was started with; empty if it belongs to another user.
    pub variables: Variables,
}

/// From the parent upwards, as far as the system tells.
#[cfg(unix)]
pub(super) fn of_this_process() -> Vec<Ancestor> {
    const DEEPEST: usize = 32;
    // Fields of /proc/PID/stat, counted from the one after the name.
    const PARENT: usize = 1;
    const START_TIME: usize = 19;

    let mut ancestors = Vec::new();
    let mut next = Some(std::os::unix::process::parent_id());
    while let Some(pid @ 1..) = next.filter(|_| ancestors.len() < DEEPEST) {
        let read = |file| std::fs::read(format!("/proc/{pid}/{file}")).unwrap_or_default();
        let (stat, environ) = (read("stat"), read("environ"));
        let (stat, environ) = (
            String::from_utf8_lossy(&stat),
            String::from_utf8_lossy(&environ),
        );
        let field = |index| stat.rsplit_once(')')?.1.split_whitespace().nth(index);
        let pairs = environ.split('\0').filter_map(|pair| pair.split_once('='));
        ancestors.push(Ancestor {
            identity: format!("{pid} {}", field(START_TIME).unwrap_or_default()),
            variables: pairs.collect(),
        });
        next = field(PARENT).and_then(|parent| parent.parse().ok());
    }
    ancestors
}

#[cfg(not(unix))]
pub(super) fn of_this_process() -> Vec<Ancestor> {
    Vec::new()
}
