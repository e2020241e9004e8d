//! How a communicator's ranks reach each other: through files in a folder that their id names.

use std::fs;
use std::path::PathBuf;

pub struct FileExchange {
    folder: PathBuf,
    rank: usize,
    world_size: usize,
}

impl FileExchange {
    /// `None` if this rank has used this id before.
    pub fn join(id: u64, rank: usize, world_size: usize) -> Option<Self> {
        let folder = std::env::temp_dir().join(format!("nccl-double-{id:x}"));
        fs::create_dir_all(&folder).unwrap();
        fs::File::create_new(folder.join(format!("joined-{rank}"))).ok()?;
        Some(Self {
            folder,
            rank,
            world_size,
        })
    }

    fn file(&self, topic: &str, rank: usize) -> PathBuf {
        self.folder.join(format!("{topic}-{rank}"))
    }

    pub fn all_have_posted(&self, topic: &str) -> bool {
        (0..self.world_size).all(|rank| self.file(topic, rank).exists())
    }

    /// Writes this rank's file for `topic`. Once all have left, the folder is gone and it does
    /// nothing.
    pub fn post(&self, topic: &str, bytes: &[u8]) {
        let draft = self.file("draft", self.rank);
        let _ =
            fs::write(&draft, bytes).and_then(|()| fs::rename(draft, self.file(topic, self.rank)));
    }

    pub fn collect(&self, topic: &str) -> Option<Vec<Vec<u8>>> {
        let read = |rank| fs::read(self.file(topic, rank)).ok();
        (self.all_have_posted(topic)).then(|| (0..self.world_size).map(read).collect())?
    }

    pub fn withdraw(&self, topic: &str) {
        let _ = fs::remove_file(self.file(topic, self.rank));
    }

    pub fn leave(&self) {
        self.post("left", &[]);
        if self.all_have_posted("left") {
            let _ = fs::remove_dir_all(&self.folder);
        }
    }
}
