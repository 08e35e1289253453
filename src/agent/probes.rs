//! `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::report::metrics::{Metrics, OPEN_METRICS};

/// The agent has one thread and ends with any of its tasks, so an answer to `/healthz` shows that all is running.
pub async fn serve(listener: TcpListener, metrics: Arc<Metrics>) -> std::io::Result<()> {
    let ready = async |State(metrics): State<Arc<Metrics>>| match metrics.is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not watching this instance's Node and its pods\n"),
    };
    let encode = async |State(metrics): State<Arc<Metrics>>| ([(CONTENT_TYPE, OPEN_METRICS)], metrics.encode());
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(encode));
    axum::serve(listener, routes.with_state(metrics)).await
}
