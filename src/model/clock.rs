//! The time that every decision goes by.
//!
//! It runs with the monotonic clock, so setting this machine's clock moves no wait. Its reading comes from the `Date` of
//! IMDS's answers, or else of the API server's, so that their times and those of other agents can be compared with it.

use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use jiff::{SignedDuration, Timestamp};

/// A `Date` is cut to the second.
const RESOLUTION: SignedDuration = SignedDuration::from_secs(1);
/// Once it is set, the clock gains or loses at most one part in this many. Servers behind one address may disagree.
const SLEW: i32 = 100;
const LONGEST_SLEW: SignedDuration = SignedDuration::from_millis(500);

static CLOCKS: LazyLock<Mutex<Clocks>> = LazyLock::new(|| Mutex::new(Clocks::new(system_origin())));

#[derive(Clone, Copy)]
pub enum Server {
    Imds,
    ApiServer,
}

/// Each clock is kept as its reading when the monotonic clock read zero.
struct Clocks {
    at_start: SignedDuration,
    /// By `Server`, each with the uptime of its last correction.
    servers: [Option<(SignedDuration, SignedDuration)>; 2],
}

impl Clocks {
    fn new(at_start: SignedDuration) -> Self {
        Self { at_start, servers: [None; 2] }
    }

    fn origin(&self) -> SignedDuration {
        self.servers.iter().flatten().next().map_or(self.at_start, |(origin, _)| *origin)
    }

    /// The server read `date` at some moment between the uptimes `sent` and `received`.
    fn record(
        &mut self,
        server: Server,
        date: SignedDuration,
        [sent, received]: [SignedDuration; 2],
        system: SignedDuration,
    ) {
        let (possible, known) = (date - received..=date + RESOLUTION - sent, self.servers[server as usize]);
        let origin = known.map_or(self.origin(), |(origin, _)| origin);
        let error = origin.clamp(*possible.start(), *possible.end()) - origin;
        let correction = match known {
            _ if error.is_zero() => error,
            // Two against one: the monotonic clock has stood still, as when a virtual machine is paused.
            _ if possible.contains(&system) && error.abs() > RESOLUTION => system - origin,
            None => error + RESOLUTION / 2 * i32::from(error.signum()),
            Some((_, corrected)) => {
                let most = ((received - corrected) / SLEW).clamp(SignedDuration::ZERO, LONGEST_SLEW);
                error.clamp(-most, most)
            }
        };
        self.servers[server as usize] = Some((origin + correction, received));
    }
}

fn clocks() -> MutexGuard<'static, Clocks> {
    CLOCKS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// On Linux it goes on while the instance hibernates.
pub fn uptime() -> SignedDuration {
    #[cfg(target_os = "linux")]
    let read = rustix::time::clock_gettime(rustix::time::ClockId::Boottime);
    #[cfg(not(target_os = "linux"))]
    let read = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    SignedDuration::new(read.tv_sec, read.tv_nsec as i32)
}

fn system_origin() -> SignedDuration {
    Timestamp::now().as_duration() - uptime()
}

pub(super) fn now() -> Timestamp {
    Timestamp::from_duration(clocks().origin() + uptime()).unwrap_or(Timestamp::MAX)
}

/// Takes in the `Date` header of an answer to a request that was sent at that uptime.
pub fn record(server: Server, date: &[u8], sent: SignedDuration) {
    if let Ok(date) = jiff::fmt::rfc2822::DateTimeParser::new().parse_timestamp(date) {
        clocks().record(server, date.as_duration(), [sent, uptime()], system_origin());
    }
}

/// How far this machine's own clock is ahead.
pub fn system_lead() -> SignedDuration {
    system_origin() - clocks().origin()
}

/// How far the API server's clock is ahead of AWS's, where that is more than a `Date` can blur.
pub fn api_server_lead() -> SignedDuration {
    let clocks = clocks();
    let lead = clocks.servers[Server::ApiServer as usize].map(|(origin, _)| origin - clocks.origin());
    lead.filter(|lead| lead.abs() > RESOLUTION * 2).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn second(count: i64) -> SignedDuration {
        SignedDuration::from_secs(count)
    }

    /// The origin after each answer: its server, by how much that is ahead, and the uptime.
    fn origins(system: i64, answers: &[(Server, i64, i64)]) -> Vec<i128> {
        let mut clocks = Clocks::new(second(1000));
        let record = |(server, ahead, uptime): &(Server, i64, i64)| {
            clocks.record(*server, second(1000 + ahead + uptime), [second(*uptime); 2], second(1000 + system));
            clocks.origin().as_millis() - 1_000_000
        };
        answers.iter().map(record).collect()
    }

    #[test]
    fn a_clock_is_set_once_and_then_only_slewed() {
        use Server::*;
        assert_eq!(origins(0, &[(Imds, 0, 1), (ApiServer, 0, 2)]), [0, 0]);
        assert_eq!(origins(0, &[(ApiServer, 180, 1), (ApiServer, 500, 11)]), [180_500, 180_600]);
        assert_eq!(origins(0, &[(ApiServer, -180, 1)]), [-179_500]);
        assert_eq!(origins(0, &[(Imds, 0, 1), (ApiServer, 180, 2)]), [0, 0], "AWS has the last word");
        assert_eq!(origins(600, &[(Imds, 0, 1), (Imds, 600, 2)]), [0, 600_000], "after a pause");
    }
}
