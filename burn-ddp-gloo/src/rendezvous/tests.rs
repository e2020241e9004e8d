//! Races over the address book, which real processes meet too rarely to test.

use std::{
    io,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};

use crate::{Group, GroupConfig, config::AddressBook, system::lock};

const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
struct Book(Mutex<Option<SocketAddr>>);

impl AddressBook for Book {
    fn publish(&self, address: SocketAddr) -> io::Result<()> {
        *lock(&self.0) = Some(address);
        Ok(())
    }

    fn look_up(&self) -> io::Result<Option<SocketAddr>> {
        Ok(*lock(&self.0))
    }
}

/// The book as a process sees it that reads and writes just before the coordinator writes.
#[derive(Debug)]
struct Overtaken {
    book: Arc<Book>,
    has_published: AtomicBool,
}

impl AddressBook for Overtaken {
    fn publish(&self, address: SocketAddr) -> io::Result<()> {
        match self.has_published.swap(true, SeqCst) {
            true => self.book.publish(address),
            false => Ok(()),
        }
    }

    fn look_up(&self) -> io::Result<Option<SocketAddr>> {
        match self.has_published.load(SeqCst) {
            true => self.book.look_up(),
            false => Ok(None),
        }
    }
}

fn connect(rank: usize, book: Arc<dyn AddressBook>) -> thread::JoinHandle<Group> {
    let mut config = GroupConfig::new(rank, 2, "127.0.0.1", 0)
        .with_min_ranks(1)
        .with_rendezvous_timeout(DEADLINE)
        .with_collective_timeout(DEADLINE);
    config.address_book = Some(book);
    thread::spawn(|| config.connect().unwrap())
}

#[test]
fn a_restarted_rank_0_joins_though_its_address_was_overwritten() {
    let book = Arc::new(Book::default());
    let founders = [0, 1].map(|rank| connect(rank, book.clone()));
    let [first, survivor] = founders.map(|rank| rank.join().unwrap());
    drop(first);
    survivor.barrier().unwrap_err();
    survivor.regroup().unwrap();

    let has_published = AtomicBool::new(false);
    let restarted = connect(
        0,
        Arc::new(Overtaken {
            book,
            has_published,
        }),
    );
    let started = Instant::now();
    while !survivor.has_waiting_joiners() {
        assert!(started.elapsed() < DEADLINE, "it never found the job");
        thread::sleep(Duration::from_millis(5));
    }
    survivor.regroup().unwrap();
    let restarted = restarted.join().unwrap();
    assert_eq!((restarted.rank(), restarted.world_size()), (1, 2));
}
