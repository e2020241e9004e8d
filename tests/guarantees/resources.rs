//! Counts what this process holds. Only systems where that works have this module.

/// The number of threads, and that of open files, sockets and other handles.
#[cfg(target_os = "linux")]
pub fn count() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|folder| std::fs::read_dir(folder).unwrap().count())
}

/// The number of threads, and that of open files, sockets and other handles.
#[cfg(windows)]
pub fn count() -> [usize; 2] {
    [windows::threads(), windows::handles()]
}

#[cfg(windows)]
mod windows {
    use windows_sys::Win32::Foundation::{
        CloseHandle, GetHandleInformation, HANDLE, INVALID_HANDLE_VALUE,
    };
    use windows_sys::Win32::System::Diagnostics::ToolHelp::{
        CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
    };

    pub fn threads() -> usize {
        let mut entry = THREADENTRY32 {
            dwSize: size_of::<THREADENTRY32>() as u32,
            ..Default::default()
        };
        let mut count = 0;
        // SAFETY: the snapshot is open until its last use, and `entry` holds its own size.
        unsafe {
            let snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0);
            assert_ne!(snapshot, INVALID_HANDLE_VALUE);
            let mut found = Thread32First(snapshot, &mut entry);
            while found != 0 {
                count += usize::from(entry.th32OwnerProcessID == std::process::id());
                found = Thread32Next(snapshot, &mut entry);
            }
            CloseHandle(snapshot);
        }
        count
    }

    /// Wine's `GetProcessHandleCount` always gives 0, so this asks about each possible handle.
    /// They are multiples of 4, and a closed one is used again before a higher one.
    pub fn handles() -> usize {
        const MOST: usize = 1024;
        // SAFETY: the call only writes the flags, and fails for a value that is no handle.
        let is_open =
            |index: &usize| unsafe { GetHandleInformation((4 * index) as HANDLE, &mut 0) };
        let count = (1..=MOST).filter(|index| is_open(index) != 0).count();
        assert!(count < MOST / 2, "too many handles to count: {count}");
        count
    }
}
