//! Slurm's compressed host lists, such as `n[007-009],m3` or `rack[1-2]-gpu[1,4]`.

use super::address::is_name_or_ipv4;

/// The first host, and whether it is the only one. The list is never expanded, as it may be huge.
pub(super) fn first_host(list: &str) -> Option<(String, bool)> {
    let mut host = String::new();
    let mut is_alone = true;
    let mut rest = list;
    while let Some(at) = rest.find(['[', ',']) {
        host += &rest[..at];
        let Some(bracketed) = rest[at..].strip_prefix('[') else {
            is_alone = false;
            rest = "";
            break;
        };
        let (ranges, after) = bracketed.split_once(']')?;
        let mut numbers = ranges.split([',', '-']);
        if !numbers.clone().all(is_number) {
            return None;
        }
        let first = numbers.next()?;
        is_alone &= numbers.all(|number| number == first);
        host += first;
        rest = after;
    }
    host += rest;
    is_name_or_ipv4(&host).then_some((host, is_alone))
}

fn is_number(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}
