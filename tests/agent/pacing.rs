//! When each scenario starts. They mostly wait, so many run at once, but on a machine that is full the control plane
//! takes seconds to answer and the product's own timeouts run out.

use std::cell::OnceCell;
use std::time::Instant;

use sandbox::{millis, seconds};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit};
use tokio::time::sleep;

const MOST_AT_ONCE: usize = 28;
/// So many run however busy the machine is, since the load may be another program's.
const FEWEST_AT_ONCE: usize = 4;
const MOST_HEAVY_AT_ONCE: usize = 2;
/// Of the processors' time. What is left over goes to the simulations.
const FULL: f64 = 0.8;

static LIGHT: Semaphore = Semaphore::const_new(MOST_AT_ONCE);
static HEAVY: Semaphore = Semaphore::const_new(MOST_HEAVY_AT_ONCE);

thread_local! {
    /// Each test has a thread of its own, and keeps its place to its end. Only its first call counts.
    static PLACE: OnceCell<Option<SemaphorePermit<'static>>> = const { OnceCell::new() };
}

fn has_begun() -> bool {
    PLACE.with(|place| place.get().is_some())
}

fn begin(permit: Option<SemaphorePermit<'static>>) {
    PLACE.with(|place| drop(place.set(permit)));
}

/// The seconds that the processors have worked, without those for threads of a low priority.
fn processor_time() -> f64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap();
    let ticks: Vec<f64> = stat.split_whitespace().skip(1).take(8).map(|time| time.parse().unwrap()).collect();
    let (nice, idle, waiting) = (ticks[1], ticks[3], ticks[4]);
    (ticks.iter().sum::<f64>() - nice - idle - waiting) / 100.0
}

/// In a container, the processors are those of its quota.
async fn is_full() -> bool {
    let (began, before) = (Instant::now(), processor_time());
    sleep(millis(500)).await;
    let processors = std::thread::available_parallelism().unwrap().get() as f64;
    processor_time() - before > FULL * processors * began.elapsed().as_secs_f64()
}

/// Waits until the machine has room for one more scenario, after those that have to be early.
pub async fn light() {
    if !has_begun() {
        sleep(seconds(1)).await;
        early().await;
    }
}

/// Comes first in a scenario that must not start late. Either it takes long, or it runs `lastcall check`, which plans
/// every app that earlier scenarios have left behind.
pub async fn early() {
    static TURN: Mutex<()> = Mutex::const_new(());
    let _turn = TURN.lock().await;
    let permit = LIGHT.acquire().await.unwrap();
    while MOST_AT_ONCE - LIGHT.available_permits() > FEWEST_AT_ONCE && is_full().await {}
    begin(Some(permit));
}

/// Comes first in a scenario that loads the machine. These start apart, and the light ones fill the gaps.
pub async fn heavy() {
    static TURN: Mutex<()> = Mutex::const_new(());
    if !has_begun() {
        let _turn = TURN.lock().await;
        let permit = HEAVY.acquire().await.unwrap();
        sleep(seconds(5)).await;
        begin(Some(permit));
    }
}

/// For scenarios that take turns among themselves, and for the very longest.
pub fn at_once() {
    begin(None);
}
