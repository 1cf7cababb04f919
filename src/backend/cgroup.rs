//! Reads the memory limits of this process's Linux control group and of its ancestors.
//!
//! Each limit applies to the usage of its own group, which includes sibling jobs. `sysinfo` reports
//! only the leaf's resident set, and ignores `memory.high`.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use super::interface::MemoryInfo;

/// The names by which one version of the memory controller is found and read.
struct Controller {
    filesystem_type: &'static str,
    /// The name in `/proc/self/cgroup`, which version 2 leaves empty.
    name: &'static str,
    limit_files: &'static [&'static str],
    usage_file: &'static str,
    /// The keys of `memory.stat` that count cache, which the kernel reclaims on demand.
    reclaimable_keys: &'static [&'static str],
}

/// Version 1 comes first: on a system that mounts both, it holds the memory controller.
const CONTROLLERS: [Controller; 2] = [
    Controller {
        filesystem_type: "cgroup",
        name: "memory",
        limit_files: &["memory.limit_in_bytes"],
        usage_file: "memory.usage_in_bytes",
        reclaimable_keys: &["total_active_file", "total_inactive_file"],
    },
    Controller {
        filesystem_type: "cgroup2",
        name: "",
        // Above `memory.high` the kernel throttles the group, and `systemd-oomd` may kill it.
        limit_files: &["memory.max", "memory.high"],
        usage_file: "memory.current",
        reclaimable_keys: &["active_file", "inactive_file", "slab_reclaimable"],
    },
];

/// Returns the limit and free memory of the group with the least free memory, if any has a limit.
/// `root` is the directory that contains `proc` and `sys`.
pub fn read_cgroup_memory(root: &Path) -> Option<MemoryInfo> {
    let groups = read_to_string(root.join("proc/self/cgroup")).ok()?;
    let mounts = read_to_string(root.join("proc/self/mountinfo")).ok()?;
    CONTROLLERS.iter().find_map(|controller| {
        let (mount_point, group) = controller.find_group(&groups, &mounts)?;
        let mount_point = root.join(mount_point.strip_prefix("/").ok()?);
        let limited =
            (group.ancestors()).filter_map(|group| controller.read_group(&mount_point.join(group)));
        limited.min_by_key(|memory| memory.free)
    })
}

impl Controller {
    /// Returns the controller's mount point, and this process's group relative to it.
    fn find_group(&self, groups: &str, mounts: &str) -> Option<(PathBuf, PathBuf)> {
        let has_name = |names: &str| names.split(',').any(|name| name == self.name);
        // Each line is `id:names:path`.
        let group = groups.lines().find_map(|line| {
            let (names, path) = line.split_once(':')?.1.split_once(':')?;
            has_name(names).then_some(Path::new(path))
        })?;
        // Each line is `id parent device root mount_point ... - type source options`.
        mounts.lines().find_map(|line| {
            let (mount, filesystem) = line.split_once(" - ")?;
            let mut paths = mount.split(' ').skip(3);
            let (mount_root, mount_point) = (paths.next()?, paths.next()?);
            let (filesystem_type, rest) = filesystem.split_once(' ')?;
            let has_controller = self.name.is_empty() || has_name(rest.split_once(' ')?.1);
            // A container may be shown a path outside its mount, whose root is then its group.
            let group = group.strip_prefix(mount_root).unwrap_or(Path::new(""));
            (filesystem_type == self.filesystem_type && has_controller)
                .then(|| (mount_point.into(), group.into()))
        })
    }

    fn read_group(&self, directory: &Path) -> Option<MemoryInfo> {
        // An unlimited group has `max` in place of a number.
        let read_bytes = |file: &&str| {
            read_to_string(directory.join(file))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        let limit: usize = self.limit_files.iter().filter_map(read_bytes).min()?;
        let statistics = read_to_string(directory.join("memory.stat")).unwrap_or_default();
        let reclaimable: usize = (statistics.lines())
            .filter_map(|line| line.split_once(' '))
            .filter(|(key, _)| self.reclaimable_keys.contains(key))
            .filter_map(|(_, bytes)| bytes.parse::<usize>().ok())
            .sum();
        let usage = read_bytes(&self.usage_file)
            .unwrap_or(0)
            .saturating_sub(reclaimable);
        Some(MemoryInfo {
            free: limit.saturating_sub(usage),
            total: limit,
            source: "the control group's memory limit",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V2_MOUNT: &str = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n";

    /// Returns the free and total bytes in a mock filesystem. `files` are under `/sys/fs/cgroup`.
    fn read_mock(groups: &str, mounts: &str, files: &[(&str, &str)]) -> Option<(usize, usize)> {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, contents: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, contents).unwrap();
        };
        write("proc/self/cgroup".into(), groups);
        write("proc/self/mountinfo".into(), mounts);
        for (path, contents) in files {
            write(format!("sys/fs/cgroup/{path}"), contents);
        }
        read_cgroup_memory(root.path()).map(|memory| (memory.free, memory.total))
    }

    #[test]
    fn ancestor_limit_counts_usage_of_sibling_jobs() {
        let files = [
            ("slice/memory.max", "1000\n"),
            ("slice/memory.current", "900\n"),
            (
                "slice/memory.stat",
                "anon 650\nshmem 50\nactive_file 120\ninactive_file 80\n",
            ),
            ("slice/job/memory.max", "600\n"),
            ("slice/job/memory.current", "10\n"),
        ];
        assert_eq!(
            read_mock("0::/slice/job\n", V2_MOUNT, &files),
            Some((300, 1000))
        );
    }

    #[test]
    fn memory_high_is_a_limit_and_max_is_none() {
        let read = |high| {
            let files = [
                ("job/memory.max", "max\n"),
                ("job/memory.high", high),
                ("job/memory.current", "100\n"),
            ];
            read_mock("0::/job\n", V2_MOUNT, &files)
        };
        assert_eq!(read("500\n"), Some((400, 500)));
        assert_eq!(read("50\n"), Some((0, 50)));
        assert_eq!(read("max\n"), None);
    }

    #[test]
    fn version_1_container_reads_the_root_of_its_mount() {
        let mounts = "37 36 0:33 /docker/a /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                      40 36 0:36 /docker/a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
                      46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
        let files = [
            ("memory/memory.limit_in_bytes", "1000\n"),
            ("memory/memory.usage_in_bytes", "700\n"),
            (
                "memory/memory.stat",
                "inactive_file 1\ntotal_inactive_file 500\n",
            ),
        ];
        for group in ["/docker/a", "/docker/a/missing", "/elsewhere"] {
            let groups = format!("4:memory:{group}\n1:cpu:/\n0::/\n");
            assert_eq!(
                read_mock(&groups, mounts, &files),
                Some((800, 1000)),
                "{group}"
            );
        }
    }
}
