//! Lists objects and follows their changes, a page of about 1 MiB at a time.
//!
//! kube's watcher takes pages of a fixed count, in three copies each: 20 MiB for 100 large pods.

use std::pin::pin;
use std::time::Duration;

use futures::StreamExt;
use kube::api::{ListParams, WatchEvent, WatchParams};
use kube::core::ApiResource;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use super::raw::{List, Nothing, Raw};
use super::{CALL_TIMEOUT, Failure, Kubernetes, parse, path};
use crate::model::time::seconds;

/// Later pages are sized by what the objects turn out to weigh.
const FIRST_PAGE: usize = 25;
const PAGE_BYTES: usize = 1 << 20;
pub(super) const LARGEST_PAGE: usize = 500;
/// The API server ends a watch after this long. One that outlasts it is dead.
const WATCH_SECONDS: u32 = 290;
/// A watch that ends sooner with nothing to report has been cut short, as by a proxy.
const SHORTEST_WATCH: Duration = seconds(1);

pub(super) enum Change<S, U> {
    Set(Raw<S, U>),
    Deleted(Raw<S, U>),
}

/// Where a listing ended, and so where its watch begins.
pub(super) struct Position<'a> {
    kind: &'a ApiResource,
    namespace: &'a str,
    params: WatchParams,
    version: String,
    only_metadata: bool,
}

impl Kubernetes {
    /// Keeps only what `keep` makes of each object.
    pub async fn list<S, U, T>(
        &self,
        kind: &ApiResource,
        namespace: &str,
        params: ListParams,
        mut keep: impl FnMut(Raw<S, U>) -> Option<T>,
    ) -> Result<Vec<T>, Failure>
    where
        Raw<S, U>: DeserializeOwned,
    {
        let mut kept = Vec::new();
        self.visit(kind, namespace, params, |raw| kept.extend(keep(raw))).await?;
        Ok(kept)
    }

    pub(super) async fn visit<'a, S, U>(
        &self,
        kind: &'a ApiResource,
        namespace: &'a str,
        params: ListParams,
        visit: impl FnMut(Raw<S, U>),
    ) -> Result<Position<'a>, Failure>
    where
        Raw<S, U>: DeserializeOwned,
    {
        self.visit_pages(kind, namespace, params, false, visit).await
    }

    /// The API server leaves all else out, of the watch too.
    pub(super) async fn visit_metadata<'a>(
        &self,
        kind: &'a ApiResource,
        params: ListParams,
        visit: impl FnMut(Raw<Nothing, Nothing>),
    ) -> Result<Position<'a>, Failure> {
        self.visit_pages(kind, "", params, true, visit).await
    }

    async fn visit_pages<'a, S, U>(
        &self,
        kind: &'a ApiResource,
        namespace: &'a str,
        mut params: ListParams,
        only_metadata: bool,
        mut visit: impl FnMut(Raw<S, U>),
    ) -> Result<Position<'a>, Failure>
    where
        Raw<S, U>: DeserializeOwned,
    {
        let path = path(kind, namespace);
        let mut limit = params.limit.map_or(FIRST_PAGE, |first| first as usize);
        loop {
            // With a limit, a request for the API server's cache would go to etcd after all.
            params.limit = params.resource_version.is_none().then_some(limit as u32);
            let body = self.fetch(if only_metadata { path.list_metadata(&params) } else { path.list(&params) }).await?;
            let (page, bytes): (List<Raw<S, U>>, usize) = (parse(&body)?, body.len());
            drop(body);
            let items = page.items.unwrap_or_default();
            limit = (PAGE_BYTES * items.len() / bytes.max(1)).clamp(FIRST_PAGE, LARGEST_PAGE);
            items.into_iter().for_each(&mut visit);
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                let ListParams { label_selector, field_selector, .. } = params;
                let params =
                    WatchParams { label_selector, field_selector, timeout: Some(WATCH_SECONDS), ..Default::default() };
                return Ok(Position {
                    kind,
                    namespace,
                    params,
                    version: page.metadata.resource_version,
                    only_metadata,
                });
            }
        }
    }

    /// Reports each change after a listing, until that fails.
    pub(super) async fn follow<S, U>(&self, mut position: Position<'_>, mut report: impl FnMut(Change<S, U>)) -> Failure
    where
        Raw<S, U>: Clone + DeserializeOwned,
    {
        loop {
            let (began, version) = (Instant::now(), position.version.clone());
            let watch = self.watch(&mut position, &mut report);
            if let Ok(Err(failure)) = timeout(seconds(WATCH_SECONDS.into()) + CALL_TIMEOUT, watch).await {
                return failure;
            }
            if position.version == version && began.elapsed() < SHORTEST_WATCH {
                return Failure::unanswered("a watch of Kubernetes ended as soon as it began");
            }
        }
    }

    async fn watch<S, U>(
        &self,
        position: &mut Position<'_>,
        report: &mut impl FnMut(Change<S, U>),
    ) -> Result<(), Failure>
    where
        Raw<S, U>: Clone + DeserializeOwned,
    {
        let (path, Position { params, version, .. }) = (path(position.kind, position.namespace), &position);
        let request =
            if position.only_metadata { path.watch_metadata(params, version) } else { path.watch(params, version) };
        let opening = self.client.request_events::<Raw<S, U>>(request.map_err(kube::Error::BuildRequest)?);
        let mut events = pin!(timeout(CALL_TIMEOUT, opening).await.map_err(|_| Failure::timeout())??);
        while let Some(event) = events.next().await {
            let change = match event? {
                WatchEvent::Added(raw) | WatchEvent::Modified(raw) => Change::Set(raw),
                WatchEvent::Deleted(raw) => Change::Deleted(raw),
                WatchEvent::Bookmark(bookmark) => {
                    position.version = bookmark.metadata.resource_version;
                    continue;
                }
                WatchEvent::Error(status) => return Err(kube::Error::Api(status.boxed()).into()),
            };
            let (Change::Set(raw) | Change::Deleted(raw)) = &change;
            if let Some(version) = &raw.metadata.resource_version {
                position.version.clone_from(version);
            }
            report(change);
        }
        Ok(())
    }
}
