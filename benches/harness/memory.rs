//! Resident memory, as Linux reports it.

use super::Result;

#[allow(dead_code, reason = "only some benchmarks measure memory")]
pub fn status_bytes(field: &str) -> Result<i64> {
    let status = std::fs::read_to_string("/proc/self/status")
        .map_err(|error| format!("measuring memory needs Linux's /proc: {error}"))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field));
    let kibibytes = line.and_then(|line| line.split_whitespace().nth(1));
    Ok(kibibytes.ok_or("no such field")?.parse::<i64>()? << 10)
}
