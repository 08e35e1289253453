//! Moments and durations as AWS, Kubernetes and people spell them.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

use jiff::{SignedDuration, Span, Timestamp};
use serde::{Deserialize, Serialize};

/// A moment whose arithmetic saturates, so that no date from outside can cause a panic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Time(Timestamp);

impl Time {
    pub const EPOCH: Self = Self(Timestamp::UNIX_EPOCH);

    pub fn now() -> Self {
        Self(super::clock::now())
    }

    /// Reads RFC 3339 (most of AWS), RFC 2822 (AWS Health) and RFC 2822 without a weekday (IMDS).
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let rfc2822 = jiff::fmt::rfc2822::DateTimeParser::new().relaxed_weekday(true);
        let parsed = text.parse().or_else(|_| rfc2822.parse_timestamp(text.replace("UTC", "GMT")));
        parsed.ok().map(Self)
    }

    /// The time from `earlier` to this moment, or zero if it is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.duration_since(earlier.0).try_into().unwrap_or_default()
    }

    /// A time by the API server's clock, by ours.
    pub fn of_api_server(time: impl Into<Self>) -> Self {
        let Self(timestamp) = time.into();
        Self(timestamp.checked_sub(super::clock::api_server_lead()).unwrap_or(timestamp))
    }

    pub fn unix_seconds(self) -> i64 {
        self.0.as_second()
    }

    pub fn timestamp(self) -> Timestamp {
        self.0
    }
}

impl From<Timestamp> for Time {
    fn from(timestamp: Timestamp) -> Self {
        Self(timestamp)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.checked_add(duration).unwrap_or(Timestamp::MAX))
    }
}

impl Sub<Duration> for Time {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.checked_sub(duration).unwrap_or(Timestamp::MIN))
    }
}

impl fmt::Display for Time {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:.0}", self.0)
    }
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Seconds as an API gives them; a negative count is zero.
pub fn signed_seconds(count: impl Into<i64>) -> Duration {
    seconds(count.into().try_into().unwrap_or(0))
}

/// Reads `90s`, `5m`, `1h 30m`, `1d`, or a bare number of seconds. Months and years count from 1970.
pub fn parse_long_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let span = || text.parse::<Span>().ok()?.to_duration(jiff::civil::date(1970, 1, 1)).ok()?.try_into().ok();
    text.parse().ok().map(seconds).or_else(span).ok_or_else(|| "not a duration such as 90s, 5m or 1h30m".into())
}

/// The same for a setting, where more than a month is a mistake.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = seconds(30 * 24 * 3600);
    Some(parse_long_duration(text)?)
        .filter(|duration| *duration <= LONGEST)
        .ok_or_else(|| "longer than the limit of 720h".into())
}

/// Spells a duration to the second, or to a tenth of one when it is short.
pub fn spell(duration: Duration) -> String {
    let step: u128 = if duration < seconds(10) { 100 } else { 1000 };
    let rounded = (duration.as_millis() + step / 2) / step * step;
    match i64::try_from(rounded) {
        Ok(short @ ..60_000) => format!("{}s", short as f64 / 1000.0),
        long => format!("{:#}", SignedDuration::from_millis(long.unwrap_or(i64::MAX))),
    }
}

/// The pause after `failures` failures in a row. `chance`, from 0 to 1, spreads a fleet's retries.
pub fn backoff(failures: u32, longest: Duration, chance: f64) -> Duration {
    let doubled = millis(100).saturating_mul(1 << failures.saturating_sub(1).min(16));
    doubled.min(longest).mul_f64(0.5 + chance / 2.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_date_is_the_same_moment() {
        for text in [
            "2031-03-04T10:00:00Z",
            "2031-03-04T10:00:00.000Z",
            "2031-03-04T11:00:00+01:00",
            "2031-03-04T10:00:00+0000",
            " 2031-03-04t10:00:00z\r\n",
            "4 Mar 2031 10:00:00 GMT",
            "04 Mar 2031 10:00:00 UTC",
            "Tue, 04 Mar 2031 10:00:00 GMT",
            "Mon, 4 Mar 2031 10:00:00 GMT",
        ] {
            assert_eq!(Time::parse(text).map(Time::unix_seconds), Some(1_930_384_800), "{text}");
        }
        assert_eq!(Time::parse("03/04/2031"), None);
    }

    #[test]
    fn durations_are_read_as_people_type_them() {
        for text in ["90", "90s", " 90 S ", "1m30s", "1m 30s", "1.5m", "90 seconds", "PT90S"] {
            assert_eq!(parse_duration(text), Ok(seconds(90)), "{text}");
        }
        for text in ["", "-5s", "soon", "9999999h"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn arithmetic_at_the_end_of_time_saturates() {
        let last = Time::parse("9999-12-30T00:00:00Z").unwrap();
        assert!(last + Duration::MAX > last);
        assert!(last - Duration::MAX < Time::default());
    }

    #[test]
    fn durations_are_spelled_briefly() {
        assert_eq!([millis(1240), seconds(45), millis(90_400)].map(spell), ["1.2s", "45s", "1m 30s"]);
    }
}
