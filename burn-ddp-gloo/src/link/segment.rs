//! Memory that two processes share, which no other user can open and no crash leaves behind.

use std::{fs::File, io};

use memmap2::{MmapOptions, MmapRaw};

use crate::system::random;

/// The segment starts with its token, by which the second process knows that it has the right one.
pub(super) const TOKEN_BYTES: usize = 16;

/// What the second process needs to open a segment: its token, then where to find it.
pub(crate) type SegmentOffer = [u64; 5];

pub(crate) struct Segment {
    map: MmapRaw,
    /// The segment can be opened for as long as its creator keeps this.
    file: Option<File>,
}

/// Maps every page now: faults would make the first calls several times slower.
fn map(file: &File) -> io::Result<MmapRaw> {
    MmapOptions::new().populate().map_raw(file)
}

impl Segment {
    /// Reserves `length` zeroed bytes now, so that touching them later cannot fail.
    pub fn create(length: usize) -> io::Result<(Self, SegmentOffer)> {
        let token: [u64; 2] = random()?;
        let (file, [a, b, c]) = platform::create(length)?;
        let map = map(&file)?;
        // SAFETY: the mapping is page-aligned, longer than a token, and known to nobody else yet.
        unsafe { map.as_mut_ptr().cast::<[u64; 2]>().write(token) };
        let file = Some(file);
        Ok((Self { map, file }, [token[0], token[1], a, b, c]))
    }

    pub fn open(offer: SegmentOffer, length: usize) -> io::Result<Self> {
        let [first, second, place @ ..] = offer;
        let map = map(&platform::open(place)?)?;
        // SAFETY: the mapping is page-aligned, and is read only if it has the expected length.
        let token = || unsafe { map.as_ptr().cast::<[u64; 2]>().read_volatile() };
        if map.len() != length.max(TOKEN_BYTES) || token() != [first, second] {
            return Err(io::Error::other("it is not the segment that was offered"));
        }
        Ok(Self { map, file: None })
    }

    /// Lets no further process open the segment.
    pub fn seal(&mut self) {
        self.file = None;
    }

    pub(super) fn base(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    pub(super) fn len(&self) -> usize {
        self.map.len()
    }
}

/// A file in `/dev/shm` that never has a name, reached through its creator's descriptor.
#[cfg(target_os = "linux")]
mod platform {
    use std::{
        fs::{self, File},
        io,
        os::{
            fd::AsRawFd,
            unix::fs::{MetadataExt, OpenOptionsExt},
        },
    };

    pub fn create(length: usize) -> io::Result<(File, [u64; 3])> {
        let file = File::options()
            .read(true)
            .write(true)
            .mode(0o600)
            .custom_flags(libc::O_TMPFILE | libc::O_EXCL)
            .open("/dev/shm")?;
        // SAFETY: the descriptor is open, and the call touches no memory of ours.
        match unsafe { libc::posix_fallocate(file.as_raw_fd(), 0, length as libc::off_t) } {
            0 => {}
            code => return Err(io::Error::from_raw_os_error(code)),
        }
        let (process, descriptor) = (std::process::id().into(), file.as_raw_fd() as u64);
        let inode = file.metadata()?.ino();
        Ok((file, [process, descriptor, inode]))
    }

    pub fn open([process, descriptor, inode]: [u64; 3]) -> io::Result<File> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        // In another container the same numbers may name something else.
        let found = fs::metadata(&path)?;
        if !found.is_file() || found.ino() != inode {
            return Err(io::Error::other("the peer is in another process namespace"));
        }
        File::options().read(true).write(true).open(path)
    }
}

/// A file in the user's temporary folder, which the system keeps in memory and deletes on close.
#[cfg(windows)]
mod platform {
    use std::{fs::File, io, os::windows::fs::OpenOptionsExt, path::PathBuf};

    const FILE_ATTRIBUTE_TEMPORARY: u32 = 0x100;
    const FILE_FLAG_DELETE_ON_CLOSE: u32 = 0x0400_0000;

    fn path([a, b, c]: [u64; 3]) -> PathBuf {
        std::env::temp_dir().join(format!("burn-ddp-{a:016x}{b:016x}{c:016x}.shm"))
    }

    pub fn create(length: usize) -> io::Result<(File, [u64; 3])> {
        let name = crate::system::random()?;
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .attributes(FILE_ATTRIBUTE_TEMPORARY)
            .custom_flags(FILE_FLAG_DELETE_ON_CLOSE)
            .open(path(name))?;
        file.set_len(length as u64)?;
        Ok((file, name))
    }

    pub fn open(name: [u64; 3]) -> io::Result<File> {
        File::options().read(true).write(true).open(path(name))
    }
}

#[cfg(not(any(target_os = "linux", windows)))]
mod platform {
    use std::{fs::File, io};

    pub fn create(_length: usize) -> io::Result<(File, [u64; 3])> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn open(_place: [u64; 3]) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(all(test, any(target_os = "linux", windows)))]
mod tests {
    use super::*;

    #[test]
    fn a_segment_opens_only_with_its_offer_and_only_until_it_is_sealed() {
        let (mut segment, offer) = Segment::create(4096).unwrap();
        #[cfg(unix)]
        {
            use std::os::unix::fs::MetadataExt;
            let file = segment.file.as_ref().unwrap().metadata().unwrap();
            assert_eq!((file.mode() & 0o777, file.nlink()), (0o600, 0));
        }
        let mut wrong_token = offer;
        wrong_token[0] ^= 1;
        assert!(Segment::open(wrong_token, 4096).is_err());
        assert!(Segment::open(offer, 8192).is_err());
        drop(Segment::open(offer, 4096).unwrap());
        segment.seal();
        #[cfg(windows)]
        drop(segment);
        assert!(Segment::open(offer, 4096).is_err());
    }
}
