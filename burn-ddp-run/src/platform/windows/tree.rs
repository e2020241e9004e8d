//! A rank and all that it starts, in a Job Object.
//!
//! Windows kills a job's processes when its last handle closes, so also when the launcher is killed.

use std::io;
use std::os::windows::io::{AsRawHandle, FromRawHandle, OwnedHandle};
use std::os::windows::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::ptr::null;

use windows_sys::Win32::Foundation::{HANDLE, INVALID_HANDLE_VALUE};
use windows_sys::Win32::System::Diagnostics::ToolHelp::{
    CreateToolhelp32Snapshot, TH32CS_SNAPTHREAD, THREADENTRY32, Thread32First, Thread32Next,
};
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation,
    SetInformationJobObject, TerminateJobObject,
};
use windows_sys::Win32::System::Threading::{
    CREATE_SUSPENDED, OpenThread, ResumeThread, THREAD_SUSPEND_RESUME,
};

use super::check;

/// The exit code of processes that the launcher ends: what a Unix shell reports for SIGKILL.
const KILLED: u8 = 137;

/// Dropping it kills every process in it.
pub(crate) struct ProcessTree {
    job: OwnedHandle,
    was_killed: bool,
}

impl ProcessTree {
    pub fn spawn(mut command: Command, _run_id: &str) -> io::Result<(Self, Child)> {
        let job = new_job()?;
        // Suspended, so that it starts nothing before it is in the job.
        let mut child = command.creation_flags(CREATE_SUSPENDED).spawn()?;
        // SAFETY: both handles are open.
        let assigned =
            unsafe { AssignProcessToJobObject(job.as_raw_handle(), child.as_raw_handle()) };
        if let Err(error) = check(assigned).and_then(|()| resume(child.id())) {
            let _ = child.kill();
            return Err(error);
        }
        let was_killed = false;
        Ok((Self { job, was_killed }, child))
    }

    /// Ranks share the launcher's console, which has already sent Ctrl-C to each of them.
    pub fn forward(&mut self, _signal: i32) {}

    /// Windows cannot ask one process to stop.
    pub fn terminate(&mut self) {
        self.kill();
    }

    pub fn is_stopped(&self) -> bool {
        false
    }

    pub fn kill(&mut self) {
        self.was_killed = true;
        // SAFETY: the handle is open.
        unsafe { TerminateJobObject(self.job.as_raw_handle(), KILLED.into()) };
    }

    /// Whether `status` is the launcher's own doing.
    pub fn caused(&self, status: ExitStatus) -> bool {
        self.was_killed && status.code() == Some(KILLED.into())
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        self.kill();
    }
}

/// # Safety
/// `handle` is what a function that opens a handle has just returned.
unsafe fn own(handle: HANDLE) -> io::Result<OwnedHandle> {
    if handle.is_null() || handle == INVALID_HANDLE_VALUE {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it is open, and nothing else owns it.
    Ok(unsafe { OwnedHandle::from_raw_handle(handle) })
}

fn new_job() -> io::Result<OwnedHandle> {
    // SAFETY: both arguments are optional, and the handle is new.
    let job = unsafe { own(CreateJobObjectW(null(), null())) }?;
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
    // SAFETY: the pointer and size are those of the structure that this class takes.
    check(unsafe {
        SetInformationJobObject(
            job.as_raw_handle(),
            JobObjectExtendedLimitInformation,
            (&raw const limits).cast(),
            size_of_val(&limits) as u32,
        )
    })?;
    Ok(job)
}

/// The standard library does not give out a child's main thread, so this looks it up.
fn resume(process: u32) -> io::Result<()> {
    // SAFETY: no memory is involved, and the handle is new.
    let threads = unsafe { own(CreateToolhelp32Snapshot(TH32CS_SNAPTHREAD, 0)) }?;
    let mut entry = THREADENTRY32 {
        dwSize: size_of::<THREADENTRY32>() as u32,
        ..Default::default()
    };
    // SAFETY: the handles are open, and `entry` is valid and holds its own size.
    unsafe {
        check(Thread32First(threads.as_raw_handle(), &mut entry))?;
        while entry.th32OwnerProcessID != process {
            check(Thread32Next(threads.as_raw_handle(), &mut entry))?;
        }
        let thread = own(OpenThread(THREAD_SUSPEND_RESUME, 0, entry.th32ThreadID))?;
        check(i32::from(ResumeThread(thread.as_raw_handle()) != u32::MAX))
    }
}
