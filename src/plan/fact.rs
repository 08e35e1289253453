//! What the planner knows, and what it does not know yet.

use std::fmt;

/// Known, or else pending or failed. An unknown never passes for "none".
pub type Fact<T> = Result<T, Unknown>;

#[derive(Clone, Debug, PartialEq)]
pub enum Unknown {
    /// The answer is on its way.
    Pending { what: String },
    /// The last attempt to read it failed.
    Failed { what: String, error: String },
}

impl Unknown {
    pub fn new(what: impl fmt::Display, error: Option<&String>) -> Self {
        match error {
            Some(error) => Self::Failed { what: what.to_string(), error: error.clone() },
            None => Self::pending(what),
        }
    }

    pub fn pending(what: impl fmt::Display) -> Self {
        Self::Pending { what: what.to_string() }
    }

    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Pending { .. })
    }
}

impl fmt::Display for Unknown {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pending { what } => write!(formatter, "reading {what}"),
            Self::Failed { what, error } => write!(formatter, "cannot read {what}: {error}"),
        }
    }
}

/// The objects that a watch shows.
pub enum Watched<'a, T> {
    Current(Vec<&'a T>),
    /// The watch has broken since it showed these.
    Stale(Vec<&'a T>, Unknown),
    NotListed(Unknown),
    /// There is nothing to watch yet.
    NotStarted,
}

impl<'a, T> Watched<'a, T> {
    /// For facts that rarely change, where the last listing will do.
    pub fn listed(self) -> Fact<Vec<&'a T>> {
        match self {
            Self::Stale(objects, _) => Ok(objects),
            other => other.current(),
        }
    }

    pub fn current(self) -> Fact<Vec<&'a T>> {
        match self {
            Self::Current(objects) => Ok(objects),
            Self::Stale(_, unknown) | Self::NotListed(unknown) => Err(unknown),
            Self::NotStarted => Err(Unknown::pending("the Node")),
        }
    }

    /// The objects as last seen.
    pub fn iter(&self) -> impl Iterator<Item = &'a T> {
        match self {
            Self::Current(objects) | Self::Stale(objects, _) => objects.as_slice(),
            Self::NotListed(_) | Self::NotStarted => &[],
        }
        .iter()
        .copied()
    }

    pub fn is_listed(&self) -> bool {
        matches!(self, Self::Current(_) | Self::Stale(..))
    }

    /// Why a watch that has been started is not current.
    pub fn unknown(&self) -> Option<&Unknown> {
        match self {
            Self::Stale(_, unknown) | Self::NotListed(unknown) => Some(unknown),
            Self::Current(_) | Self::NotStarted => None,
        }
    }
}
