-- What format 1 wrote. Users have files like this, so it is never to be edited.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE documents (key TEXT PRIMARY KEY, expires REAL NOT NULL);
INSERT INTO "documents" VALUES('default:054bb5626c08e0eae265f4bd33e086ae',9e999);
INSERT INTO "documents" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d',9e999);
CREATE TABLE fields (
    key TEXT REFERENCES documents ON DELETE CASCADE,
    field TEXT,
    value BLOB NOT NULL,
    PRIMARY KEY (key, field)
);
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','0',CAST('{"id":"msg_f24a63646468163e397770baaa64db85","role":"system","parts":["old"],"is_system_prompt":true}' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','at:msg_f24a63646468163e397770baaa64db85',CAST('0' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','1',CAST('{"id":"msg_203ac248e4dca0ddf1c3808537e7f09f","role":"user","parts":["é 🦉"],"name":"n"}' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','at:msg_203ac248e4dca0ddf1c3808537e7f09f',CAST('1' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','2',CAST('{"id":"msg_6c090d990b845759e6b01ad31c42135f","role":"assistant","parts":["é 🦉"],"cache_key":"default:a355990cff26:ff5c41789f682055c77b4bcb368c6f9e:080b483faee8be9e534aeb6ad39568c3"}' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','at:msg_6c090d990b845759e6b01ad31c42135f',CAST('2' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','3',CAST('{"id":"msg_b26bf7b78b65b2b93d16a874bf082252","role":"system","parts":["new"],"is_system_prompt":true}' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','at:msg_b26bf7b78b65b2b93d16a874bf082252',CAST('3' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','4',CAST('{"id":"msg_d32221b29a8a54d5d5c5519efdad4042","role":"user","parts":["cut short"]}' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','at:msg_d32221b29a8a54d5d5c5519efdad4042',CAST('4' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','5',CAST('{"id":"msg_1615fe399c3f30ca79b21508ee73555e","role":"assistant","parts":["cut"],"is_cut_short":true,"cache_key":"default:a355990cff26:ff5c41789f682055c77b4bcb368c6f9e:999b904f84bfd7291115d55b731d9c92"}' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','at:msg_1615fe399c3f30ca79b21508ee73555e',CAST('5' AS BLOB));
INSERT INTO "fields" VALUES('default:054bb5626c08e0eae265f4bd33e086ae','head',CAST('{"format":1,"birth":"d2df7fd896554dd0","revision":"08e8602ad6cd0e23","length":6,"responses":0,"conversation":{"id":"chat/1","created_at":1798192485,"metadata":{"k":"v"},"path":{"spans":[[0,6]],"turns":2,"system":[3],"window_budget":1021}}}' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','0',CAST('{"id":"msg_25262b50362273bda9620c9ae71497c1","role":"user","parts":["root"]}' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','at:msg_25262b50362273bda9620c9ae71497c1',CAST('0' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','1',CAST('{"id":"msg_74b8e3511af6c8647cf918c662aab11b","role":"assistant","parts":["root"],"cache_key":"default:a355990cff26:ff5c41789f682055c77b4bcb368c6f9e:7b3d6e2871ef2f1979b3f40b4c295587"}' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','at:msg_74b8e3511af6c8647cf918c662aab11b',CAST('1' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','resp_dcdd43d63d15a6f09b9787b9b5323e5d3bd666bf61aa3ea39fe3a6f1',CAST('{"details":{"instructions":null,"previous_response_id":null,"store":true,"truncation":"disabled","metadata":{},"temperature":null,"top_p":null,"top_logprobs":0,"tool_choice":"auto","parallel_tool_calls":true,"conversation":null,"max_output_tokens":null,"text":{"format":{"type":"text"}},"tools":[],"id":"resp_dcdd43d63d15a6f09b9787b9b5323e5d3bd666bf61aa3ea39fe3a6f1","object":"response","created_at":1798192485,"model":"scripted","status":"completed","error":null,"incomplete_details":null,"completed_at":1798192485,"stop_reason":"end_token","usage":{"input_tokens":7,"input_tokens_details":{"cached_tokens":0,"cache_write_tokens":0},"output_tokens":5,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":12}},"path":{"spans":[[0,2]],"turns":1,"window_budget":1023},"own_items":[0,2]}' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','2',CAST('{"id":"msg_87a2dc2775164f2e06edbeccd56b3ed2","role":"user","parts":["left"]}' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','at:msg_87a2dc2775164f2e06edbeccd56b3ed2',CAST('2' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','3',CAST('{"id":"msg_59a03bdad71b0007d564fb9a48e9a9b9","role":"assistant","parts":["left"],"cache_key":"default:a355990cff26:ff5c41789f682055c77b4bcb368c6f9e:17489ef6e5f4ec5accda110cde2352ff"}' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','at:msg_59a03bdad71b0007d564fb9a48e9a9b9',CAST('3' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','resp_dcdd43d63d15a6f09b9787b9b5323e5d4266e87313ba4bc565935b30',CAST('{"details":{"instructions":null,"previous_response_id":"resp_dcdd43d63d15a6f09b9787b9b5323e5d3bd666bf61aa3ea39fe3a6f1","store":true,"truncation":"disabled","metadata":{},"temperature":null,"top_p":null,"top_logprobs":0,"tool_choice":"auto","parallel_tool_calls":true,"conversation":null,"max_output_tokens":null,"text":{"format":{"type":"text"}},"tools":[],"id":"resp_dcdd43d63d15a6f09b9787b9b5323e5d4266e87313ba4bc565935b30","object":"response","created_at":1798192485,"model":"scripted","status":"completed","error":null,"incomplete_details":null,"completed_at":1798192485,"stop_reason":"end_token","usage":{"input_tokens":19,"input_tokens_details":{"cached_tokens":6,"cache_write_tokens":0},"output_tokens":5,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":24}},"path":{"spans":[[0,4]],"turns":2,"window_budget":1023},"own_items":[2,4]}' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','4',CAST('{"id":"msg_48c2de4779e83392827798da14d29efd","role":"user","parts":["right"]}' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','at:msg_48c2de4779e83392827798da14d29efd',CAST('4' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','5',CAST('{"id":"msg_078e7e75236fdc8c67100055fd1424f2","role":"assistant","parts":["right"],"cache_key":"default:a355990cff26:ff5c41789f682055c77b4bcb368c6f9e:4bfe6f2b3cbdf27ddace3a866bd85785"}' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','at:msg_078e7e75236fdc8c67100055fd1424f2',CAST('5' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','resp_dcdd43d63d15a6f09b9787b9b5323e5dad61e12ff3dd669ab56fb45e',CAST('{"details":{"instructions":null,"previous_response_id":"resp_dcdd43d63d15a6f09b9787b9b5323e5d3bd666bf61aa3ea39fe3a6f1","store":true,"truncation":"disabled","metadata":{},"temperature":null,"top_p":null,"top_logprobs":0,"tool_choice":"auto","parallel_tool_calls":true,"conversation":null,"max_output_tokens":null,"text":{"format":{"type":"text"}},"tools":[],"id":"resp_dcdd43d63d15a6f09b9787b9b5323e5dad61e12ff3dd669ab56fb45e","object":"response","created_at":1798192485,"model":"scripted","status":"completed","error":null,"incomplete_details":null,"completed_at":1798192485,"stop_reason":"end_token","usage":{"input_tokens":20,"input_tokens_details":{"cached_tokens":13,"cache_write_tokens":0},"output_tokens":6,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":26}},"path":{"spans":[[0,2],[4,6]],"turns":2,"window_budget":1023},"own_items":[4,6]}' AS BLOB));
INSERT INTO "fields" VALUES('default:dcdd43d63d15a6f09b9787b9b5323e5d','head',CAST('{"format":1,"birth":"b8697985a08a2d48","revision":"13fb0d305c20f528","length":6,"responses":3,"conversation":null}' AS BLOB));
CREATE INDEX by_expiry ON documents (expires);
COMMIT;
