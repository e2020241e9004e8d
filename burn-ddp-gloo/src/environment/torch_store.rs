//! The key-value store of torchrun's agent, which occupies `MASTER_PORT`.
//!
//! A request is an opcode and its arguments. Integers are in the host's byte order, and each key or
//! value follows its length as a `u64`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, ToSocketAddrs};
use std::sync::Mutex;
use std::time::Duration;

use crate::config::AddressBook;
use crate::system::lock;

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const MAGIC: u32 = 0x3C85_F7CE;
const KEY_EXISTS: u8 = 0;
const LONGEST_VALUE: u64 = 128;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(super) struct TorchStore {
    host: String,
    port: u16,
    key: String,
    connection: Mutex<Option<TcpStream>>,
}

impl TorchStore {
    pub fn new(host: &str, port: u16, job_id: &str) -> Self {
        Self {
            host: host.into(),
            port,
            key: format!("/burn-ddp/{job_id}/address"),
            connection: Mutex::default(),
        }
    }

    /// Runs `exchange` on the connection, which is kept unless something fails.
    fn talk<T>(&self, exchange: impl FnOnce(&mut TcpStream) -> io::Result<T>) -> io::Result<T> {
        let mut kept = lock(&self.connection);
        let stream = kept.take().map_or_else(|| self.connect(), Ok);
        let result = stream.and_then(|mut stream| {
            let reply = exchange(&mut stream)?;
            *kept = Some(stream);
            Ok(reply)
        });
        result.map_err(|error| {
            let text = format!(
                "torchrun's store at {}, port {}: {error}",
                self.host, self.port
            );
            io::Error::new(error.kind(), text)
        })
    }

    fn connect(&self) -> io::Result<TcpStream> {
        let mut attempt = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in (self.host.as_str(), self.port).to_socket_addrs()? {
            attempt = attempt.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let mut stream = attempt?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        stream.set_write_timeout(Some(REPLY_TIMEOUT))?;
        stream.write_all(&[&[VALIDATE][..], &MAGIC.to_ne_bytes()].concat())?;
        Ok(stream)
    }

    fn has_key(&self, stream: &mut TcpStream) -> io::Result<bool> {
        let key_count = 1u64.to_ne_bytes();
        stream.write_all(&[&[CHECK][..], &key_count, &sized(&self.key)].concat())?;
        Ok(read_array(stream)? == [KEY_EXISTS])
    }
}

impl AddressBook for TorchStore {
    fn publish(&self, address: SocketAddr) -> io::Result<()> {
        self.talk(|stream| {
            let value = sized(&address.to_string());
            stream.write_all(&[&[SET][..], &sized(&self.key), &value].concat())?;
            // SET has no reply.
            match self.has_key(stream)? {
                true => Ok(()),
                false => Err(io::Error::other("it did not keep rank 0's address")),
            }
        })
    }

    fn look_up(&self) -> io::Result<Option<SocketAddr>> {
        self.talk(|stream| {
            if !self.has_key(stream)? {
                return Ok(None);
            }
            stream.write_all(&[&[GET][..], &sized(&self.key)].concat())?;
            let length = u64::from_ne_bytes(read_array(stream)?);
            if length > LONGEST_VALUE {
                return Err(io::Error::other("its reply is too long to be an address"));
            }
            let mut value = vec![0; length as usize];
            stream.read_exact(&mut value)?;
            let Ok(mut address) = String::from_utf8_lossy(&value).parse::<SocketAddr>() else {
                return Ok(None);
            };
            // Rank 0 shares the store's host, whose name may mean loopback to it alone.
            let store = stream.peer_addr()?.ip();
            if (address.ip().is_loopback() || address.ip().is_unspecified()) && !store.is_loopback()
            {
                address.set_ip(store);
            }
            Ok(Some(address))
        })
    }
}

fn sized(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}

fn read_array<const N: usize>(stream: &mut TcpStream) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}
