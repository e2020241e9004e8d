//! A real torchrun is run by `.ci/launchers`. These cover what it would never send.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::{io, thread};

use crate::config::AddressBook;
use crate::environment::{address_file::AddressFile, torch_store::TorchStore};

fn address(port: u16) -> SocketAddr {
    ([127, 0, 0, 1], port).into()
}

#[test]
fn a_file_serves_one_job_and_goes_with_its_last_writer() {
    let book = |job: &str| AddressFile::for_job(&format!("test {} {job}", std::process::id()));
    let (first, second, reader) = (book("a"), book("a"), book("a"));
    assert_eq!(reader.look_up().unwrap(), None);
    first.publish(address(1)).unwrap();
    assert_eq!(reader.look_up().unwrap(), Some(address(1)));
    assert_eq!(book("b").look_up().unwrap(), None);

    second.publish(address(2)).unwrap();
    drop(first);
    assert_eq!(reader.look_up().unwrap(), Some(address(2)));
    drop(second);
    assert_eq!(reader.look_up().unwrap(), None);
}

fn look_up_with_reply(reply: &[u8]) -> io::Result<Option<SocketAddr>> {
    let listener = TcpListener::bind(address(0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::scope(|scope| {
        scope.spawn(|| {
            let (mut stream, _) = listener.accept().unwrap();
            stream.write_all(reply).unwrap();
            stream.shutdown(Shutdown::Write).unwrap();
            let _ = stream.read_to_end(&mut Vec::new());
        });
        TorchStore::new("127.0.0.1", port, "job").look_up()
    })
}

#[test]
fn a_store_reply_is_bounded_and_checked() {
    let reply =
        |length: u64, value: &str| [&[0][..], &length.to_ne_bytes(), value.as_bytes()].concat();
    assert_eq!(
        look_up_with_reply(&reply(11, "127.0.0.1:9")).unwrap(),
        Some(address(9))
    );
    assert_eq!(look_up_with_reply(&[1]).unwrap(), None);
    assert_eq!(look_up_with_reply(&reply(4, "junk")).unwrap(), None);
    for bad in [reply(u64::MAX, ""), reply(11, "127"), Vec::new()] {
        let message = look_up_with_reply(&bad).unwrap_err().to_string();
        assert!(message.contains("torchrun's store"), "{message}");
    }
}
