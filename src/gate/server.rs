//! The gate's one HTTPS port: reviews at the secret path, and `/healthz`, `/readyz` and `/metrics`.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, FromRequest, Request};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::Listener;
use futures::FutureExt;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::admission::Admission;
use super::metrics::Metrics;
use super::registration::Serving;
use super::review::Review;
use crate::model::names::sha256;
use crate::model::time::seconds;
use crate::report::metrics::OPEN_METRICS;

/// A real review has 2 KiB, and more only for a user in very many groups.
const LARGEST_REVIEW: usize = 256 * 1024;
const LARGEST_HEAD: usize = 16 * 1024;
/// One for each review that is under way.
const MOST_CONNECTIONS: usize = 1000;
/// Each takes 40 KiB once its handshake begins. More would be no quicker, since they share their reads.
const MOST_AT_ONCE: usize = 48;
/// For a handshake, a review's head, its body, and the reviews under way at the end.
const TIMEOUT: Duration = seconds(3);

type Current = watch::Receiver<Option<Serving>>;

pub async fn serve(
    mut listener: TcpListener,
    serving: Current,
    admission: Arc<Admission>,
    metrics: Arc<Metrics>,
    end: impl Future,
) {
    let routes = routes(serving.clone(), admission, metrics);
    let turns = Arc::new(Semaphore::new(MOST_AT_ONCE));
    let (mut connections, mut end) = (JoinSet::new(), pin!(end));
    loop {
        let (stream, _) = tokio::select! {
            accepted = Listener::accept(&mut listener) => accepted,
            _ = &mut end => break,
        };
        while connections.try_join_next().is_some() {}
        // A closed connection lets the eviction through at once, where a queue would hold it up.
        if let Some(Serving { tls, .. }) = serving.borrow().as_ref().filter(|_| connections.len() < MOST_CONNECTIONS) {
            connections.spawn(converse_in_turn(stream, tls.clone().into(), routes.clone(), turns.clone()));
        }
    }
    drop(listener);
    let _ = timeout(TIMEOUT, connections.join_all()).await;
}

async fn converse_in_turn(stream: TcpStream, tls: TlsAcceptor, routes: Router, turns: Arc<Semaphore>) {
    // A connection that says nothing takes no turn.
    if let Ok(Ok(_turn)) = timeout(TIMEOUT, stream.readable().then(|_| turns.acquire())).await {
        Box::pin(converse(stream, tls, routes)).await;
    }
}

async fn converse(stream: TcpStream, tls: TlsAcceptor, routes: Router) {
    let _ = stream.set_nodelay(true);
    let Ok(Ok(stream)) = timeout(TIMEOUT, tls.accept(stream)).await else { return };
    let mut http = http1::Builder::new();
    // The API server would go on using an open connection to a replica that is stopping, and a review that is lost on
    // it lets an eviction through.
    http.keep_alive(false).timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_buf_size(LARGEST_HEAD);
    let _ = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(routes)).await;
}

fn routes(serving: Current, admission: Arc<Admission>, metrics: Arc<Metrics>) -> Router {
    let review = async move |request: Request| {
        // Hashes, so that the time of the comparison says nothing of the path.
        let path = serving.borrow().as_ref().map(|serving| sha256(serving.credentials.path()));
        match path == Some(sha256(request.uri().path())) {
            true => Box::pin(answer(&admission, request)).await,
            false => (StatusCode::NOT_FOUND, "reviews are taken only at the webhook's own path\n").into_response(),
        }
    };
    // Without a certificate there is no answer at all, so any answer shows that the gate is ready.
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(async || "ready\n"))
        .route("/metrics", get(async move || ([(CONTENT_TYPE, OPEN_METRICS)], metrics.encode())))
        .fallback(post(review))
        .layer(DefaultBodyLimit::max(LARGEST_REVIEW))
}

async fn answer(admission: &Admission, request: Request) -> Response {
    let review = match timeout(TIMEOUT, Bytes::from_request(request, &())).await {
        Ok(Ok(body)) => Review::read(&body),
        Ok(Err(rejection)) => {
            return (rejection.status(), format!("{rejection}; a review may have {LARGEST_REVIEW} bytes\n"))
                .into_response();
        }
        Err(_) => return (StatusCode::REQUEST_TIMEOUT, "the review did not arrive in time\n").into_response(),
    };
    match review {
        Ok(review) => {
            let answer = review.answer(admission.refusal(&review).await);
            ([(CONTENT_TYPE, "application/json")], answer.to_string()).into_response()
        }
        Err(why) => {
            (StatusCode::BAD_REQUEST, format!("not an AdmissionReview of an eviction: {why}\n")).into_response()
        }
    }
}
