// Calls to the API. Paths are relative, so the page also works behind a path prefix.

const UNREACHABLE = "The server cannot be reached. It may have stopped, or the network may be down.";
const CUT_OFF = "The connection to the server was lost before the reply ended.";

// An error's `status` is 0 if the server gave no answer.
function failure(message, status) {
  return Object.assign(new Error(message), { status });
}

function unlessAborted(message) {
  return (error) => {
    throw error.name === "AbortError" ? error : failure(message, 0);
  };
}

export async function call(path, key, { body, signal } = {}) {
  if (/[^!-~]/.test(key)) throw failure("A key has no spaces or accents.", 401);
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const options = { method: body ? "POST" : "GET", headers, signal, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(unlessAborted(UNREACHABLE));
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  if (error?.message) throw failure(error.message, response.status);
  if (response.status >= 502) throw failure(UNREACHABLE, 0); // a proxy's own page
  throw failure(`The server answered ${response.status}.`, response.status);
}

export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(unlessAborted(CUT_OFF));
  let unfinished = "";
  for (let read = await next(); !read.done; read = await next()) {
    const events = (unfinished + read.value).split("\n\n");
    unfinished = events.pop();
    for (const event of events) {
      if (event.startsWith(":")) continue; // a comment, which keeps the connection alive
      const data = event.slice("data: ".length);
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(chunk.error.message, 500);
      yield chunk;
    }
  }
  throw failure(CUT_OFF, 0);
}
