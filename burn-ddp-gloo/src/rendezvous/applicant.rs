//! A process on its way in: it calls the master until it is given a view.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    time::{Duration, Instant},
};

use super::{
    doors,
    gathering::{Gathered, gather},
};
use crate::{
    Error, GroupConfig, Result,
    control::{Admission, Application, View},
    net::{Event, Line, Purpose, Switchboard, Trouble, address::Master, frame},
    system::{refused, warn},
};

/// How often a waiting process asks for news, which also shows that it is alive.
const ASK_INTERVAL: Duration = Duration::from_millis(250);
/// How long to put up with the wrong listener at the master address: it may be a job that is ending.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long rank 0 looks for a running job before it starts to gather a new one.
const GLANCE: Duration = Duration::from_millis(500);

/// How one call to one address ended, short of a final refusal.
enum Answer {
    Start(View),
    Redirect(SocketAddr),
    /// Nobody is there yet, or any more.
    Absent,
    /// Somebody is there who will not have this process.
    Unwelcome,
    /// A job is there, and the call should be repeated.
    Again,
}

pub(super) struct Applicant<'a> {
    config: &'a GroupConfig,
    master: &'a Master,
    application: Application,
    board: &'a mut Switchboard,
    started: Instant,
    /// The last thing learned, for when time runs out.
    news: String,
    warned: bool,
}

impl<'a> Applicant<'a> {
    pub fn new(
        config: &'a GroupConfig,
        master: &'a Master,
        application: Application,
        board: &'a mut Switchboard,
        started: Instant,
    ) -> Self {
        Self {
            config,
            master,
            application,
            board,
            started,
            news: "rank 0 never came: it has published no address".into(),
            warned: false,
        }
    }

    /// Gives the first view that has this process in it, and whether this process founded it.
    pub fn run(mut self, mut bound: Option<TcpListener>) -> Result<(View, bool)> {
        let is_first = self.config.rank == 0;
        let (mut hint, mut unwelcome_since) = (None, None);
        let mut delay = Duration::from_millis(2);
        // A restarted rank 0 must join the running job. Where binding the master port would not
        // show that there is one, it has to ask first.
        let mut must_ask = match self.config.address_book {
            Some(_) => self.config.min_ranks.is_some(),
            None => self.master.is_public,
        };
        loop {
            let mut port_taken = false;
            if is_first && hint.is_none() && !must_ask {
                match bound
                    .take()
                    .map_or_else(|| self.open_door(), |door| Ok(vec![door]))
                {
                    Ok(listeners) => match self.found(listeners)? {
                        Gathered::Formed(view) => return Ok((view, true)),
                        Gathered::Running(address) => hint = Some(address),
                    },
                    Err(error) if error.kind() == io::ErrorKind::AddrInUse => port_taken = true,
                    Err(error) => return Err(self.cannot_listen(&error.to_string())),
                }
            }
            let answer = match hint.take() {
                Some(address) => self.call(address, self.config.heartbeat_timeout)?,
                None if is_first && !port_taken => self.call_master(GLANCE)?,
                None if is_first => self.call_master(4 * PATIENCE)?,
                None => self.call_master(self.config.heartbeat_timeout)?,
            };
            must_ask &= matches!(answer, Answer::Again | Answer::Redirect(_));
            // An address book may hold a stale address for as long as rank 0 takes to start.
            let is_final = self.config.address_book.is_none();
            match answer {
                Answer::Start(view) => return Ok((view, false)),
                Answer::Redirect(address) => (hint, unwelcome_since) = (Some(address), None),
                Answer::Unwelcome | Answer::Absent if port_taken => {
                    if unwelcome_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                        let cause = format!("the port is in use, and {}", self.news);
                        return Err(self.cannot_listen(&cause));
                    }
                }
                Answer::Unwelcome if is_final => {
                    if unwelcome_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                        return Err(Error::Rendezvous(self.news));
                    }
                }
                Answer::Unwelcome | Answer::Absent | Answer::Again => unwelcome_since = None,
            }
            self.check_time()?;
            std::thread::sleep(delay);
            delay = (delay * 3 / 2).min(Duration::from_millis(50));
        }
    }

    fn cannot_listen(&self, cause: &str) -> Error {
        let GroupConfig {
            master_host,
            master_port,
            ..
        } = self.config;
        Error::Rendezvous(format!(
            "rank 0 cannot listen on port {master_port} of {master_host}: {cause}. Choose another \
             MASTER_PORT"
        ))
    }

    fn open_door(&self) -> io::Result<Vec<TcpListener>> {
        let mut master = self.master.clone();
        if self.config.address_book.is_some() {
            master.addresses.iter_mut().for_each(|a| a.set_port(0));
        }
        master.bind()
    }

    fn found(&mut self, listeners: Vec<TcpListener>) -> Result<Gathered> {
        let mut published = None;
        if let Some(book) = &self.config.address_book {
            let own = self.application.member.address.ip();
            let bound = listeners.iter().filter_map(|door| door.local_addr().ok());
            let best = bound.min_by_key(|address| address.is_ipv4() != own.is_ipv4());
            let mut address = best.ok_or_else(|| self.cannot_listen("it has no address"))?;
            if address.ip().is_unspecified() {
                address.set_ip(own);
            }
            book.publish(address)
                .map_err(refused("publish rank 0's address"))?;
            published = Some(address);
        }
        for listener in listeners {
            self.board.listen(listener).map_err(refused("listen"))?;
        }
        gather(
            self.config,
            &self.application,
            self.board,
            self.started,
            published,
        )
    }

    fn check_time(&mut self) -> Result<()> {
        let (waited, news) = (self.started.elapsed(), &self.news);
        let timeout = self.config.rendezvous_timeout;
        if waited >= timeout {
            return Err(Error::Rendezvous(format!("after {timeout:?}, {news}")));
        }
        if waited >= self.config.slow_warning && !std::mem::replace(&mut self.warned, true) {
            let rank = self.config.rank;
            warn(&format!(
                "rank {rank} has waited {waited:.0?} to join: {news}"
            ));
        }
        Ok(())
    }

    fn call_master(&mut self, silence: Duration) -> Result<Answer> {
        let addresses = doors(self.config, self.master).unwrap_or_else(|error| {
            self.news = format!("rank 0's address could not be looked up: {error}");
            Vec::new()
        });
        for address in addresses {
            match self.call(address, silence)? {
                Answer::Absent => {}
                answer => return Ok(answer),
            }
        }
        Ok(Answer::Absent)
    }

    fn call(&mut self, address: SocketAddr, silence: Duration) -> Result<Answer> {
        let purpose = Purpose::Join(self.application.clone());
        let line = self.board.dial(address, None, purpose);
        let answer = self.converse(line, address, silence);
        self.board.close(line);
        answer
    }

    fn converse(&mut self, line: Line, at: SocketAddr, mut silence: Duration) -> Result<Answer> {
        let nobody = |why: &dyn std::fmt::Display| match self.config.rank {
            0 => format!("no burn-ddp job answers at {at} ({why})"),
            _ => format!(
                "rank 0 never came: nobody answers at {at} ({why}). Check that it is running, and \
                 MASTER_ADDR, MASTER_PORT and the firewall"
            ),
        };
        let (mut heard, mut asked) = (Instant::now(), None::<Instant>);
        loop {
            for event in self.board.wait(ASK_INTERVAL / 2) {
                match event {
                    Event::Opened(from, _) if from == line => {
                        silence = self.config.heartbeat_timeout.max(4 * ASK_INTERVAL);
                        (heard, asked) = (Instant::now(), Some(Instant::now()));
                    }
                    Event::Frame(from, frame) if from == line => {
                        heard = Instant::now();
                        if let Some(answer) = self.read(&frame)? {
                            return Ok(answer);
                        }
                    }
                    Event::Closed(from, Trouble::Rejected(why)) if from == line => {
                        self.news = format!("the listener at {at} is not this job's: {why}");
                        return Ok(Answer::Unwelcome);
                    }
                    Event::Closed(from, _) if from == line && asked.is_some() => {
                        return Ok(Answer::Again);
                    }
                    Event::Closed(from, why) if from == line => {
                        self.news = nobody(&why);
                        return Ok(Answer::Absent);
                    }
                    // Left over from a gathering that this process gave up.
                    Event::Opened(other, _) | Event::Frame(other, _) => self.board.close(other),
                    Event::Closed(..) => {}
                }
            }
            if asked.is_none() || heard.elapsed() > silence {
                self.news = nobody(&"no reply");
            }
            self.check_time()?;
            if heard.elapsed() > silence {
                return Ok(Answer::Absent);
            }
            if let Some(asked) = asked.as_mut().filter(|at| at.elapsed() >= ASK_INTERVAL) {
                *asked = Instant::now();
                self.board.send(line, &[]);
            }
        }
    }

    fn read(&mut self, frame: &[u8]) -> Result<Option<Answer>> {
        let (news, answer) = match frame::decode(frame) {
            Some(Admission::Start(view)) => return Ok(Some(Answer::Start(view))),
            Some(Admission::Redirect(to)) => return Ok(Some(Answer::Redirect(to))),
            Some(Admission::Refused(why)) => return Err(Error::Rendezvous(why)),
            Some(Admission::Wait(why)) => (why, None),
            Some(Admission::Taken(why)) => (why, Some(Answer::Unwelcome)),
            Some(Admission::Later) => {
                let why = "an earlier job still holds the master address";
                (why.into(), Some(Answer::Again))
            }
            None => {
                let why = "the master's answer makes no sense";
                (why.into(), Some(Answer::Unwelcome))
            }
        };
        self.news = news;
        Ok(answer)
    }
}
