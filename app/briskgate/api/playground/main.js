// The chat: sending, stopping and retrying, and keeping it for the life of the tab.

import { call, chunks } from "./client.js";
import * as settings from "./settings.js";
import * as transcript from "./transcript.js";

const PREFILL_PAUSE_MS = 150;
const STORAGE_KEY = "briskgate-playground-1";
const INTERRUPTED = "The reply was interrupted, since the page was left or reloaded.";
const NEEDS_EDITING = [400, 413];
const [composer, notice, send, stop, reset] = ["composer", "of-chat", "send", "stop", "reset"].map((id) =>
  document.getElementById(id),
);
const draft = composer.elements.draft;

let turns = [];
let replying = null; // the AbortController of the reply under way
let prefilling = null;
let prefillTimer;
let isLeaving = false; // a browser fails the page's calls before it says that the page is hidden

// A turn that got no answer is left out, since some models refuse an empty message.
function requestFor(question, options = settings.request(), earlier = turns) {
  const answered = earlier.filter((turn) => turn.isDone && !turn.error && turn.answer.trim());
  const history = answered.flatMap(({ question, answer }) => [
    { role: "user", content: question },
    { role: "assistant", content: answer },
  ]);
  return { ...options, messages: [...options.messages, ...history, { role: "user", content: question }] };
}

async function promptOf(turn) {
  const body = requestFor(turn.question, turn.options, turns.slice(0, turns.indexOf(turn)));
  return (await call("apply-template", settings.key(), { body })).json();
}

function cancelPrefill() {
  clearTimeout(prefillTimer);
  prefilling?.abort();
}

function schedulePrefill() {
  clearTimeout(prefillTimer);
  if (!settings.wantsPrefill() || !draft.value.trim() || replying) return;
  prefillTimer = setTimeout(() => {
    cancelPrefill();
    prefilling = new AbortController();
    const options = { body: requestFor(draft.value.trim()), signal: prefilling.signal };
    call("v1/prefill", settings.key(), options).catch(() => {}); // sending will say what is wrong
  }, PREFILL_PAUSE_MS);
}

async function receive(turn, signal) {
  await Promise.race([settings.modelsKnown(), new Promise((resolve) => (signal.onabort = resolve))]);
  const sent = performance.now();
  const streamed = { stream: true, stream_options: { include_usage: true, include_drafts: true } };
  settings.keepModel();
  turn.options = settings.request();
  const body = { ...requestFor(turn.question, turn.options), ...streamed };
  const response = await call("v1/chat/completions", settings.key(), { body, signal });
  const { figures } = turn;
  const isHit = response.headers.get("X-Cache") === "HIT";
  figures.similarity = response.headers.get("X-Cache-Similarity");
  figures.cache = figures.similarity ? "semantic HIT" : response.headers.get("X-Cache");
  figures["dropped turns"] = Number(response.headers.get("X-Dropped-Turns"));
  let first;
  for await (const { model, choices: [choice], usage, drafted_tokens: drafted } of chunks(response)) {
    const { content, refusal, reasoning_content: thought } = choice?.delta ?? {};
    figures.model = model;
    figures.stop = choice?.stop_reason ?? figures.stop;
    if (content || refusal || thought) {
      first ??= performance.now();
      figures["first token"] = `${Math.round(first - sent)} ms`;
      turn.thought += thought ?? "";
      turn.answer += content || refusal || "";
      transcript.update(turn);
    }
    if (usage) {
      const rate = ((usage.completion_tokens - 1) / (performance.now() - first)) * 1000;
      figures["tokens/s"] = !isHit && rate > 0 ? Math.round(rate) : "–";
      figures["from drafts"] = !isHit && drafted && `${drafted} of ${usage.completion_tokens} tokens`;
      figures.reused = `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens}`;
    }
  }
}

// Focus stays with a reader who has gone on to another control.
function setReplying(controller) {
  const isFocusFree = [document.body, send, stop].includes(document.activeElement);
  replying = controller;
  send.ariaDisabled = Boolean(controller);
  stop.hidden = !controller;
  if (isFocusFree) draft.focus();
}

async function ask(question) {
  const turn = { question, thought: "", answer: "", figures: {}, error: null, isDone: false };
  let failure = null;
  isLeaving = false;
  cancelPrefill();
  notice.textContent = "";
  turns.push(turn);
  transcript.add(turn, { retry, promptOf });
  setReplying(new AbortController());
  try {
    await receive(turn, replying.signal);
  } catch (error) {
    if (error.name === "AbortError") turn.figures.stop = "by you";
    else failure = error;
  }
  turn.error = failure && (isLeaving ? INTERRUPTED : failure.message);
  turn.isDone = true;
  transcript.update(turn);
  setReplying(null);
  if (NEEDS_EDITING.includes(failure?.status) && !draft.value) { // it would only be refused again
    forget(turn);
    draft.value = question;
    notice.textContent = failure.message;
  } else {
    settings.refresh();
  }
  save();
}

function forget(turn) {
  turns = turns.filter((each) => each !== turn);
  transcript.remove(turn);
}

function retry(turn) {
  if (replying || !settings.isValid()) return;
  forget(turn);
  ask(turn.question);
}

function save() {
  const cut = { isDone: true, error: INTERRUPTED };
  const kept = turns.map((turn) => (turn.isDone ? turn : { ...turn, ...cut }));
  try {
    sessionStorage[STORAGE_KEY] = JSON.stringify({ turns: kept, draft: draft.value, fields: settings.values() });
  } catch {
    notice.textContent = "The browser will not store this chat, so a reload would lose it.";
  }
}

function restore() {
  try {
    const saved = JSON.parse(sessionStorage[STORAGE_KEY]);
    settings.restore(saved.fields);
    draft.value = saved.draft;
    turns = saved.turns;
  } catch {
    return; // there is none
  }
  for (const turn of turns) transcript.add(turn, { retry, promptOf });
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const question = draft.value.trim();
  if (!settings.isValid()) return;
  draft.focus();
  if (!question || replying) return;
  draft.value = "";
  ask(question);
});
draft.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});
draft.addEventListener("input", schedulePrefill);
stop.addEventListener("click", () => replying?.abort());
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && replying?.abort());
reset.addEventListener("click", () => {
  replying?.abort();
  turns.forEach(forget);
  notice.textContent = "";
  draft.focus();
  save();
});
addEventListener("beforeunload", () => (isLeaving = true));
addEventListener("pagehide", save);
restore();
settings.refresh();
