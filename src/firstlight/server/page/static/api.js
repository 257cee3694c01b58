// Requests to the server that served this file.

const root = new URL("..", import.meta.url);
export const BASE_URL = root.origin + root.pathname; // ends in a slash

let credentials = {}; // in memory only, so a reload forgets the key

/** `Authorization` is left to a proxy that has a login of its own. A header's value is a string of bytes. */
export function useKey(key) {
  credentials = { "X-Api-Key": String.fromCharCode(...new TextEncoder().encode(key.trim())) };
}

/** The server holds its reply back for a moment if it is still in `phase`. */
export async function fetchState(phase) {
  const url = `${BASE_URL}page/state?${new URLSearchParams({ phase })}`;
  const response = await fetch(url, { headers: credentials, signal: AbortSignal.timeout(20_000) });
  if (!response.ok) throw await refusal(response);
  return response.json();
}

/** With a `file` it sends a form, and otherwise JSON. */
export async function post({ path, body, file }, signal) {
  const headers = file ? credentials : { ...credentials, "Content-Type": "application/json" };
  const sent = file ? formOf({ ...body, file }) : JSON.stringify(body);
  const response = await fetch(BASE_URL + path, { method: "POST", headers, body: sent, signal });
  if (!response.ok) throw await refusal(response);
  return response;
}

/** The events of a stream. It throws if one is an error, or if the stream is cut short. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the connection ended before the reply did");
}

function formOf(fields) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.append(name, value);
  return form;
}

async function refusal(response) {
  const body = await response.json().catch(() => null);
  return new Error(body?.error?.message ?? `the server answered ${response.status} ${response.statusText}`);
}
