//! The default number of CPU threads.
//!
//! An operation is split into equal tasks and ends with the slowest. So an SMT sibling only competes
//! for its core's multipliers, and an efficiency core delays the performance cores.

use sysinfo::System;

/// Returns one thread for each core that adds speed, within this process's affinity and quota.
pub fn get_default_thread_count() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    // A virtual machine may report all of its logical CPUs as one core.
    let physical = System::physical_core_count().map_or(allowed, |cores| cores.max(allowed / 2));
    allowed
        .min(physical)
        .min(count_performance_cores().unwrap_or(allowed))
}

/// Returns `None` where the system does not report core capacities.
#[cfg(target_os = "linux")]
fn count_performance_cores() -> Option<usize> {
    let read_capacity = |cpu| {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/cpu_capacity");
        std::fs::read_to_string(path).ok()?.trim().parse().ok()
    };
    find_best_core_count((0..).map_while(read_capacity).collect())
}

/// Returns how many of the fastest cores maximise throughput, if all run at the slowest one's speed.
#[cfg(target_os = "linux")]
fn find_best_core_count(mut capacities: Vec<usize>) -> Option<usize> {
    capacities.sort_unstable_by(|one, other| other.cmp(one));
    (1..=capacities.len()).max_by_key(|count| count * capacities[count - 1])
}

/// Apple's efficiency cores have about a third of the speed, too little to add throughput.
#[cfg(target_vendor = "apple")]
fn count_performance_cores() -> Option<usize> {
    if !read_sysctl(c"hw.perflevel1.name")?.starts_with(b"Efficiency") {
        return None;
    }
    let count = read_sysctl(c"hw.perflevel0.physicalcpu")?;
    Some(u32::from_ne_bytes(count.try_into().ok()?) as usize)
}

#[cfg(target_vendor = "apple")]
fn read_sysctl(name: &std::ffi::CStr) -> Option<Vec<u8>> {
    const MAX_BYTES: usize = 64;

    let mut value = [0u8; MAX_BYTES];
    let mut len = value.len();
    let no_new_value = std::ptr::null_mut();
    // SAFETY: the name is NUL-terminated, and the call writes at most `len` bytes to `value`.
    let status = unsafe {
        libc::sysctlbyname(
            name.as_ptr(),
            value.as_mut_ptr().cast(),
            &mut len,
            no_new_value,
            0,
        )
    };
    (status == 0).then(|| value[..len].to_vec())
}

#[cfg(not(any(target_os = "linux", target_vendor = "apple")))]
fn count_performance_cores() -> Option<usize> {
    None
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::find_best_core_count;

    #[test]
    fn slow_cores_count_only_where_they_add_speed() {
        let mixed = |fast, slow, capacity| [vec![capacity; slow], vec![1024; fast]].concat();
        assert_eq!(find_best_core_count(mixed(4, 4, 400)), Some(4));
        assert_eq!(find_best_core_count(mixed(2, 8, 600)), Some(10));
        assert_eq!(find_best_core_count(mixed(6, 0, 0)), Some(6));
        assert_eq!(find_best_core_count(Vec::new()), None);
    }
}
