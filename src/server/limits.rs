//! The bounds on the server's time and memory. `docs/serve.md` lists each.

use std::time::Duration;

/// The number of long requests that cannot be preempted. Each uses every core or the whole GPU.
pub const MAX_LONG_JOBS: usize = 2;
/// One more worker is always available to short requests.
pub const WORKER_COUNT: usize = MAX_LONG_JOBS + 1;
/// A request is long once it has been computed for this time.
pub const TIME_SLICE: Duration = Duration::from_millis(250);
/// A prefill cannot be interrupted. With more multiplications, it may exceed [`TIME_SLICE`].
pub const MAX_SHORT_PREFILL_MACS: usize = 5_000_000_000;

/// The number of requests that are being received, queued, computed or streamed.
pub const MAX_OPEN_REQUESTS: usize = 128;
/// The extra connections let further requests receive a 429. Beyond them, clients wait.
pub const MAX_CONNECTIONS: usize = 4 * MAX_OPEN_REQUESTS;

/// This fits the longest prompt at four bytes per character.
pub const MAX_BODY_BYTES: usize = 1 << 20;
/// The timeout for receiving the headers, and again for the body.
pub const READ_TIMEOUT: Duration = Duration::from_secs(10);

/// The number of choices of one request, over all prompts. OpenAI's API has the same limit.
pub const MAX_CHOICES: usize = 128;
/// Each stop text is compared at every character.
pub const MAX_STOP_TEXTS: usize = 16;
/// The characters of all choices of one request, prompts included.
pub const MAX_RESPONSE_CHARS: usize = 250_000;
/// The same if each character is scored, which adds about 200 bytes to the response.
pub const MAX_SCORED_CHARS: usize = 10_000;
/// The limit on scored characters times `logprobs`.
pub const MAX_TOP_LOGPROBS: usize = 1_000_000;
