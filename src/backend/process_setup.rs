//! Process-wide settings, which an application may change but a library must not change implicitly.

/// Configures the process for headless machines. It is optional; call it first in `main`.
///
/// On Linux it keeps Mesa's drivers from printing an error where there is no desktop, and keeps
/// unused malloc arenas from exhausting an address-space limit.
pub fn prepare_process() {
    #[cfg(target_os = "linux")]
    if is_single_threaded() {
        set_nonexistent_wayland_display();
        #[cfg(target_env = "gnu")]
        use_one_arena_if_address_space_is_limited();
    }
}

#[cfg(target_os = "linux")]
fn is_single_threaded() -> bool {
    std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1)
}

/// Mesa looks for a Wayland display when it lists adapters, and prints an error if
/// `XDG_RUNTIME_DIR` is unset. Given an absolute path that does not exist, it is silent. The
/// directory must stay unset, since some builds of Mesa map files there and crash if they cannot.
#[cfg(target_os = "linux")]
fn set_nonexistent_wayland_display() {
    const DISPLAY: &str = "WAYLAND_DISPLAY";
    let is_unset = |variable| std::env::var_os(variable).is_none();
    if is_unset("XDG_RUNTIME_DIR") && is_unset(DISPLAY) {
        // SAFETY: there is no other thread to read the environment meanwhile.
        unsafe { std::env::set_var(DISPLAY, "/nonexistent") };
    }
}

/// Glibc reserves 64 MiB of addresses for each thread's arena. Under `ulimit -v` those use the address
/// space that a job was sized for, and a later small allocation aborts the process.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn use_one_arena_if_address_space_is_limited() {
    let mut limit = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: the call only fills `limit`, which it leaves alone if it fails.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    if limit.rlim_cur != libc::RLIM_INFINITY {
        // SAFETY: there is no other thread to allocate meanwhile.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}
