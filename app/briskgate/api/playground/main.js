// The page. Text from the model or the server only ever goes into text nodes.

import { call, chunks } from "./client.js";

const PREFILL_PAUSE_MS = 150;
const [settings, composer, log, notice, send, stop, reset, toggle] = [
  "settings", "composer", "log", "notice", "send", "stop", "reset", "toggle",
].map((id) => document.getElementById(id));
const fields = settings.elements;
const draft = composer.elements.draft;

let history = [];
let replying = null; // the AbortController of the reply under way
let prefilling = null;
let prefillTimer;

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function showSettings(isOpen) {
  toggle.ariaExpanded = settings.classList.toggle("open", isOpen);
}

function showError(error) {
  notice.textContent = error.status === 401 ? "Enter a valid API key in the settings." : error.message;
  if (error.status === 401) showSettings(true);
}

function keepingLatestInView(change) {
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  change();
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function requestFor(content) {
  const number = (field) => (field.value === "" ? null : field.valueAsNumber);
  const system = fields.system.value ? [{ role: "system", content: fields.system.value }] : [];
  return {
    model: fields.model.value,
    messages: [...system, ...history, { role: "user", content }],
    temperature: number(fields.temperature),
    max_tokens: number(fields.limit),
    early_stop: {
      sentences: number(fields.sentences),
      deadline_ms: number(fields.deadline),
      regex: fields.regex.value || null,
      repetition: fields.repetition.checked,
    },
  };
}

async function loadModels() {
  try {
    const { data } = await (await call("models", fields.key.value.trim())).json();
    const chatting = data.filter(({ task }) => (task ?? "generate") === "generate");
    fields.model.replaceChildren(...chatting.map(({ id }) => new Option(id)));
    notice.textContent = "";
  } catch (error) {
    showError(error);
  }
}

function cancelPrefill() {
  clearTimeout(prefillTimer);
  prefilling?.abort();
}

function schedulePrefill() {
  clearTimeout(prefillTimer);
  if (!fields.prefill.checked || !draft.value.trim() || replying) return;
  prefillTimer = setTimeout(() => {
    cancelPrefill();
    prefilling = new AbortController();
    const options = { body: requestFor(draft.value.trim()), signal: prefilling.signal };
    call("prefill", fields.key.value.trim(), options).catch(() => {}); // sending will say what is wrong
  }, PREFILL_PAUSE_MS);
}

// Streams into `text`, and fills in `figures` as they become known.
async function receive(body, signal, text, figures) {
  const sent = performance.now();
  body = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await call("chat/completions", fields.key.value.trim(), { body, signal });
  figures.cache = response.headers.get("X-Cache");
  figures["dropped turns"] = Number(response.headers.get("X-Dropped-Turns")) || undefined;
  let first;
  for await (const { choices: [choice], usage } of chunks(response)) {
    if (choice?.delta.content) {
      first ??= performance.now();
      figures["first token"] = `${Math.round(first - sent)} ms`;
      keepingLatestInView(() => text.appendData(choice.delta.content));
    }
    figures.stop = choice?.stop_reason ?? figures.stop;
    if (usage) {
      const rate = ((usage.completion_tokens - 1) / (performance.now() - first)) * 1000;
      figures["tokens/s"] = figures.cache !== "HIT" && rate > 0 ? Math.round(rate) : "–";
      figures.reused = `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens}`;
    }
  }
}

function showFigures(reply, figures) {
  const list = add(reply, "dl");
  for (const name of ["first token", "tokens/s", "reused", "cache", "stop", "dropped turns"]) {
    if (figures[name] === undefined) continue;
    const pair = add(list, "div");
    add(pair, "dt", "", name);
    add(pair, "dd", "", figures[name]);
  }
}

function setReplying(controller) {
  replying = controller;
  send.hidden = Boolean(controller);
  stop.hidden = !controller;
}

async function ask(content) {
  const [chat, body, figures] = [history, requestFor(content), {}];
  const question = add(log, "p", "text user", content);
  const reply = add(log, "article");
  const text = add(reply, "p", "text").appendChild(new Text());
  log.scrollTop = log.scrollHeight;
  reply.ariaBusy = true;
  setReplying(new AbortController());
  try {
    await receive(body, replying.signal, text, figures);
  } catch (error) {
    figures.stop = error.name === "AbortError" ? "by you" : "error";
    if (error.name !== "AbortError") showError(error);
  }
  setReplying(null);
  reply.ariaBusy = false;
  if (figures.stop === "error" && !text.data) { // give the message back, to try again
    question.remove();
    reply.remove();
    draft.value ||= content;
    return;
  }
  chat.push({ role: "user", content }, { role: "assistant", content: text.data });
  keepingLatestInView(() => showFigures(reply, figures));
}

composer.addEventListener("submit", (event) => {
  event.preventDefault();
  const content = draft.value.trim();
  if (!content || replying) return;
  if (!settings.checkValidity()) {
    showSettings(true);
    settings.reportValidity();
    return;
  }
  cancelPrefill();
  draft.value = notice.textContent = "";
  draft.focus();
  ask(content);
});
draft.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
});
draft.addEventListener("input", schedulePrefill);
stop.addEventListener("click", () => replying?.abort());
reset.addEventListener("click", () => {
  replying?.abort();
  history = [];
  log.replaceChildren();
  notice.textContent = "";
  draft.focus();
});
toggle.addEventListener("click", () => showSettings(!settings.classList.contains("open")));
settings.addEventListener("submit", (event) => event.preventDefault());
fields.key.addEventListener("change", loadModels);
loadModels();
